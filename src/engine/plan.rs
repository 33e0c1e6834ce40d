//! What a job comes to: the stages that it passes through, its first input, its class and its first deadline.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::deadline::Timing;
use super::job::{Ending, Job, JobError, MAX_SOUND_SECONDS, Report, Stage, Urgency, Utterance, Voice};
use super::priority::Class;
use super::thinker::Question;
use crate::media::{MODEL_RATE, Pixels};
use crate::models::roles::Text;

/// A transcript may decide whether to stop talking, so it is due before any first sound.
const VERDICT_DUE: Duration = Duration::from_millis(150);
const FIRST_SOUND_DUE: Duration = Duration::from_millis(500);
/// A caption takes nothing from live turns until it is this late.
const CAPTION_DUE: Duration = Duration::from_secs(2);
/// The silences before and after a caller's turn.
const TURN_GAPS: Duration = Duration::from_secs(2);

/// All are later than speech, since a picture costs as much as a whole turn.
fn allowance(urgency: Urgency) -> Duration {
    Duration::from_secs(match urgency {
        Urgency::Awaited => 1,
        Urgency::Watching => 3,
        Urgency::Ahead => 10,
    })
}

/// What a plan depends on, besides the job.
pub struct Setting<'a> {
    pub voices: &'a [Voice],
    pub has_audio_encoder: bool,
    /// The session is one HTTP request.
    pub is_request: bool,
    /// The session has lately spoken.
    pub is_caller: bool,
}

pub enum Input {
    Hearing(Utterance),
    Sight(Pixels),
    Thinker(Question),
    /// With the report that follows the speech.
    Talker([Text; 3], Report),
    /// It comes later, a unit at a time.
    Stream,
    /// The job needs no stage.
    Answered([Report; 2]),
}

#[derive(Clone)]
pub struct Plan {
    pub stages: Vec<Stage>,
    pub timing: Timing,
    /// Its class while somebody is waiting for it.
    awaited_class: Class,
    /// It hears or answers someone.
    pub is_talk: bool,
    /// How long its audio is.
    pub listens: Duration,
    /// How much of a conversation its utterance is.
    pub turn: Option<Duration>,
    pub voice: Option<Voice>,
    pub sound: Option<Arc<[f32]>>,
}

impl Plan {
    pub fn new(job: Job, setting: &Setting, since: Instant) -> Result<(Self, Input), JobError> {
        let is_bulk = match &job {
            Job::Upload(_) | Job::Caption(_) => true,
            Job::Reply(reply) => setting.is_request || (reply.delivery.is_none() && !setting.is_caller),
            _ => setting.is_request,
        };
        let awaited_class = if is_bulk { Class::Bulk } else { Class::Live };
        let is_background =
            matches!(job, Job::Prefill(_) | Job::Judge(_) | Job::See(_, Urgency::Ahead | Urgency::Watching));
        let class = if is_background { Class::Background } else { awaited_class };
        let mut plan = Self {
            stages: Vec::new(),
            timing: Timing { class, is_speculative: false, since, allowance: FIRST_SOUND_DUE, is_periodic: false },
            awaited_class,
            is_talk: matches!(
                job,
                Job::Hear(_)
                    | Job::Upload(_)
                    | Job::Caption(_)
                    | Job::Reply(_)
                    | Job::WeighTurnEnd(_)
                    | Job::Listen { .. }
                    | Job::Converse { .. }
            ),
            listens: Duration::ZERO,
            turn: None,
            voice: None,
            sound: None,
        };
        let delivery = match &job {
            Job::Reply(reply) => reply.delivery,
            Job::Say(_, delivery) => *delivery,
            _ => None,
        };
        plan.voice = delivery.map(|own| setting.voices.get(own.voice).cloned().ok_or(JobError::NoVoice)).transpose()?;
        let speaking = delivery.iter().flat_map(|_| [Stage::Talker, Stage::Code2wav]);
        let thinks = |allowance, question| (vec![Stage::Thinker], allowance, Input::Thinker(question));
        let input;
        (plan.stages, plan.timing.allowance, input) = match job {
            Job::Hear(utterance) | Job::Upload(utterance) => {
                let Utterance { samples, is_glimpse, .. } = &utterance;
                plan.listens = Duration::from_secs_f64(samples.len() as f64 / f64::from(MODEL_RATE));
                plan.turn = (!is_glimpse && !is_bulk).then(|| plan.listens + TURN_GAPS);
                let fits = (1..=MAX_SOUND_SECONDS * MODEL_RATE as usize).contains(&samples.len());
                plan.sound = (setting.has_audio_encoder && !is_glimpse && fits).then(|| Arc::clone(samples));
                let stages = [Stage::Hearing].into_iter().chain(plan.sound.iter().map(|_| Stage::AudioEncoder));
                (stages.collect(), VERDICT_DUE, Input::Hearing(utterance))
            }
            Job::Caption(window) => (vec![Stage::Hearing], CAPTION_DUE, Input::Hearing(window)),
            Job::Listen { period } => {
                plan.timing.is_periodic = true;
                (vec![Stage::Hearing], period, Input::Stream)
            }
            Job::Converse { period } => {
                plan.timing.is_periodic = true;
                (vec![Stage::Duplex], period, Input::Stream)
            }
            Job::See(pixels, urgency) => (vec![Stage::Sight], allowance(urgency), Input::Sight(pixels)),
            Job::Reply(reply) => {
                let stages = [Stage::Thinker].into_iter().chain(speaking).collect();
                (stages, FIRST_SOUND_DUE, Input::Thinker(Question::Reply(reply)))
            }
            Job::WeighTurnEnd(reply) => thinks(VERDICT_DUE, Question::WeighTurnEnd(reply)),
            Job::Prefill(reply) => thinks(allowance(Urgency::Ahead), Question::Prefill(reply)),
            // Before the frame that follows the one in question.
            Job::Judge(messages) => thinks(allowance(Urgency::Watching) / 2, Question::Judge(messages)),
            Job::Say(text, _) => {
                let finished = Report::Finished(Ending { first_token: Some(Duration::ZERO), ..Ending::default() });
                let input = match delivery {
                    Some(own) => {
                        Input::Talker([Text::Start(own, Arc::default()), Text::Piece(text), Text::End], finished)
                    }
                    None => Input::Answered([Report::Text(text), finished]),
                };
                (speaking.collect(), FIRST_SOUND_DUE, input)
            }
            Job::Speculative(job) => {
                let (mut plan, input) = Self::new(*job, setting, since)?;
                plan.timing.is_speculative = true;
                return Ok((plan, input));
            }
        };
        Ok((plan, input))
    }

    /// The job is due as if it had been submitted now: a speculative one as itself, and any other with this urgency.
    pub fn hasten(&mut self, urgency: Urgency, now: Instant) {
        self.timing = Timing {
            class: if urgency == Urgency::Awaited { self.awaited_class } else { Class::Background },
            is_speculative: false,
            since: now,
            allowance: if self.timing.is_speculative { self.timing.allowance } else { allowance(urgency) },
            ..self.timing
        };
    }
}
