//! From a turn's end to an item with a transcript, and to the knowledge that a reply is owed.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::drafting::{Words, join};
use super::replying::failure;
use super::{Dialogue, Pending};
use crate::engine::{JobId, Report, Transcript};
use crate::protocol::*;
use crate::session::conversation::new_id;
use crate::session::input::SAMPLES_PER_MS;
use crate::session::turns::has_words;

#[derive(Default)]
pub struct Commits {
    /// A reply is owed, since this moment. It opens once nothing is in its way.
    pub owed: Option<Instant>,
    /// The conversation has input that no response has seen.
    pub is_unanswered: bool,
    /// The detector has ended a turn since the client last did.
    pub by_detector: bool,
    /// The client's latest commit, until everything up to it has been dealt with.
    pub open: Option<OpenCommit>,
    /// The end of the last reply or turn, once there has been a reply.
    pub quiet_since: Option<Instant>,
}

pub struct OpenCommit {
    audio_end_ms: u64,
    /// How many frames came before it.
    frames: u64,
    /// A response that opened after it has run its course.
    pub is_answered: bool,
}

/// One part of an item, waiting for its words.
pub struct Transcribing {
    pub job: JobId,
    /// The words of a long turn's earlier pieces.
    pub earlier: Transcript,
    pub item_id: String,
    pub index: usize,
    pub audio_ms: u64,
    /// If it holds words, they are owed a reply from this moment.
    pub answer: Option<Instant>,
}

impl Dialogue {
    /// The detector's end of a turn.
    pub(super) fn end_turn(&mut self, span: Range<u64>, create_response: bool) {
        self.commits.by_detector = true;
        self.file_turn(span, create_response && self.settings.mode != Mode::Transcription, CommitOutcome::Taken);
    }

    /// The client's end of a turn.
    pub(super) fn commit(&mut self, commit: Commit) -> Result<(), Error> {
        let (is_native, decisions) = (self.settings.mode == Mode::Native, self.settings.conduct.decisions);
        let (end, turn) = (self.audio.position(), self.audio.turns.start());
        let span = turn.filter(|_| self.caller_may_be_speaking()).unwrap_or(self.audio.untaken().start)..end;
        let follows_detector =
            std::mem::take(&mut self.commits.by_detector) && turn.is_none() && !self.audio.may_hold_speech;
        self.audio.hinted_words.extend(commit.transcript);
        if span.is_empty() && !follows_detector && !is_native {
            return Err(Error::new(Code::InputEmpty, "there is no audio in the input buffer to commit"));
        }
        self.commits.open = Some(OpenCommit {
            audio_end_ms: end / SAMPLES_PER_MS,
            frames: self.vision.feed.counts.received,
            is_answered: false,
        });
        self.replies.iter_mut().for_each(|reply| reply.follows_commit = false);

        let is_speech = commit.is_speech.unwrap_or(turn.is_some() || !self.audio.hinted_words.is_empty());
        if decisions && (!is_speech || span.is_empty()) {
            let outcome = if self.audio.has_dismissed { CommitOutcome::Backchannel } else { CommitOutcome::Empty };
            let item = self.stop_speech(&span);
            self.emit(Event::Committed(Committed {
                item,
                previous_item_id: None,
                history_len: self.conversation.len(),
                outcome,
            }));
            if !is_native {
                self.emit(Event::Listen(ListenReason::SilenceOrNoise));
            }
            self.drop_verdicts();
            self.audio.consume(end);
        } else if follows_detector {
            self.drop_verdicts();
            self.audio.consume(end);
        } else if is_native {
            self.file_turn(span, true, CommitOutcome::Taken);
        } else if self.has_open_reply() && decisions {
            let outcome = CommitOutcome::Deferred { response_requested: commit.create_response };
            self.file_turn(span, commit.create_response, outcome);
        } else {
            self.file_turn(span, false, CommitOutcome::Taken);
            if commit.create_response {
                self.create_response(ResponseOptions::default())?;
            }
        }
        Ok(())
    }

    /// Gives the turn's item, with no transcript yet.
    fn stop_speech(&mut self, span: &Range<u64>) -> Item {
        let announced = self.audio.item_id.take();
        let is_reported = self.settings.turn_detection.is_some() || self.settings.conduct.decisions;
        if let Some(item_id) = announced.clone().filter(|_| is_reported) {
            self.emit(Event::SpeechStopped { item_id, audio_end_ms: span.end / SAMPLES_PER_MS });
        }
        let duration_ms = span.end.saturating_sub(span.start) / SAMPLES_PER_MS;
        user_item(announced.unwrap_or_else(|| new_id("item")), duration_ms)
    }

    pub(super) fn file_turn(&mut self, span: Range<u64>, answer: bool, outcome: CommitOutcome) {
        let item = self.stop_speech(&span);
        let (item_id, audio_ms) = (item.id.clone(), (span.end - span.start) / SAMPLES_PER_MS);
        self.add_turn(item, outcome);
        let hinted = self.audio.hinted_words.trim().to_owned();
        let words = if !hinted.is_empty() || !self.audio.may_hold_speech {
            self.drop_drafts();
            Words::Known(Transcript { text: hinted, ..Default::default() })
        } else {
            self.words_of(span.clone())
        };
        self.drop_check();
        let answer = answer.then_some(self.now);
        let filed = |job, earlier| Transcribing { job, earlier, item_id, index: 0, audio_ms, answer };
        match words {
            Words::Known(transcript) => {
                self.file_transcript(filed(self.jobs.latest(), Transcript::default()), transcript)
            }
            Words::Coming(job, earlier) => self.transcribing.push(filed(job, earlier)),
        }
        self.audio.consume(span.end);
    }

    fn add_turn(&mut self, item: Item, outcome: CommitOutcome) {
        self.open_messages();
        let previous_item_id = self.conversation.push(item.clone());
        self.conversation.trim(&self.config);
        self.stamp.turn_id += 1;
        self.commits.is_unanswered = true;
        self.commits.quiet_since = self.commits.quiet_since.map(|_| self.now);
        self.emit(Event::Committed(Committed {
            item,
            previous_item_id,
            history_len: self.conversation.len(),
            outcome,
        }));
    }

    pub(super) fn transcribed(&mut self, job: JobId, report: Report) {
        let Some(index) = self.transcribing.iter().position(|transcribing| transcribing.job == job) else { return };
        let mut transcribing = self.transcribing.remove(index);
        match report {
            Report::Heard(transcript) => {
                let transcript = join(std::mem::take(&mut transcribing.earlier), transcript);
                self.file_transcript(transcribing, transcript);
            }
            report => {
                let (Transcribing { item_id, index, .. }, Some(error)) = (transcribing, failure(report)) else {
                    return;
                };
                // Clients look for a refusal among the errors.
                if error.code == Code::ServerFull || !self.reports_transcripts() {
                    self.emit(Event::Error(error.clone()));
                }
                if self.reports_transcripts() {
                    self.emit(Event::TranscriptionFailed { item_id, content_index: index as u32, error });
                }
            }
        }
    }

    fn reports_transcripts(&self) -> bool {
        let Settings { transcription, conduct, mode, .. } = &self.settings;
        transcription.is_some() || conduct.decisions || *mode == Mode::Transcription
    }

    fn file_transcript(&mut self, transcribing: Transcribing, Transcript { text, language, sounds, .. }: Transcript) {
        let Transcribing { item_id, index, audio_ms, answer, .. } = transcribing;
        let transcript = if has_words(&text) { text } else { String::new() };
        let own_inputs = self.replies.iter_mut().filter_map(|reply| reply.input.as_mut());
        for conversation in own_inputs.chain([&mut self.conversation]) {
            conversation.set_transcript(&item_id, index, &transcript);
            conversation.set_sounds(&item_id, index, &sounds);
        }
        let is_wordless = transcript.is_empty();
        if transcript.split_whitespace().nth(2).is_some() && !language.is_empty() {
            self.audio.language = Some(language.clone());
        }
        if self.conversation.get(&item_id).is_none() {
            return;
        }
        let is_for_us = self.heed_words(&item_id, &transcript, true);
        if self.reports_transcripts() {
            self.emit(Event::Transcribed { item_id, content_index: index as u32, transcript, language, audio_ms });
        }
        match answer {
            Some(_) if is_wordless && self.settings.mode == Mode::Turns => {
                self.emit_decision(Event::Listen(ListenReason::SilenceOrNoise));
            }
            Some(since) if !is_wordless && is_for_us => self.commits.owed = Some(since),
            _ => {}
        }
    }

    /// Once all input up to the client's commit has been dealt with, says so.
    pub(super) fn answer_commit(&mut self) {
        // A forced listen, or speech after the commit, puts the reply off for as long as the client likes.
        let is_put_off = self.must_listen() || self.caller_may_be_speaking();
        let is_busy =
            !self.transcribing.is_empty() || !self.replies.is_empty() || (self.commits.owed.is_some() && !is_put_off);
        let is_watching = self.commits.open.as_ref().is_some_and(|commit| self.may_yet_remark(commit.frames));
        let Some(OpenCommit { audio_end_ms, is_answered, .. }) =
            self.commits.open.take_if(|_| !is_busy && !is_watching)
        else {
            return;
        };
        if self.settings.mode == Mode::Native && !is_answered {
            self.emit(Event::Listen(ListenReason::Decided));
        }
        if self.settings.report_settled {
            self.emit(Event::InputSettled { audio_end_ms });
        }
    }

    /// Drops the audio that is not yet a turn, and any reply that is owed but has not opened.
    pub(super) fn clear_input(&mut self) {
        self.backlog.retain(|pending| !matches!(pending, Pending::Hints(_) | Pending::Frame(_)));
        self.drop_verdicts();
        self.audio.consume(self.audio.position());
        if self.settings.conduct.decisions {
            self.forgive();
        }
    }

    /// No reply is owed for what has been said so far.
    pub(super) fn forgive(&mut self) -> bool {
        let pending = self.transcribing.iter_mut().filter_map(|transcribing| transcribing.answer.take());
        pending.chain(self.commits.owed.take()).count() > 0
    }

    pub(super) fn idle_deadline(&self) -> Option<Instant> {
        let timeout = Duration::from_millis(self.settings.turn_detection?.idle_timeout_ms?.into());
        let is_busy = !self.replies.is_empty() || !self.transcribing.is_empty() || self.commits.owed.is_some();
        let since = self.commits.quiet_since.filter(|_| !is_busy && !self.caller_may_be_speaking())?;
        Some(self.playback_end().map_or(since, |end| end.max(since)) + timeout)
    }

    /// Commits the silence as a turn, and replies to it.
    pub(super) fn prompt_idle_caller(&mut self) {
        self.commits.quiet_since = None;
        let (item_id, end) = (new_id("item"), self.audio.position());
        let [audio_start_ms, audio_end_ms] = [self.audio.uncommitted, end].map(|position| position / SAMPLES_PER_MS);
        self.emit(Event::IdleTimeout { item_id: item_id.clone(), audio_start_ms, audio_end_ms });
        let words = "(I have said nothing for a while. Ask me briefly whether I am still there.)";
        self.add_turn(user_item(item_id.clone(), audio_end_ms - audio_start_ms), CommitOutcome::Taken);
        self.conversation.set_transcript(&item_id, 0, words);
        self.audio.consume(end);
        self.commits.owed = Some(self.now);
    }
}

fn user_item(id: String, duration_ms: u64) -> Item {
    let content = vec![Part::Audio { transcript: None, duration_ms }];
    Item { id, kind: ItemKind::Message(Role::User), status: ItemStatus::Completed, content }
}
