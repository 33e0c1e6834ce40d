//! Replies in the caller's language.

use super::*;

const QUESTION: &str = "Wie geht es dir?";

impl World {
    /// The last reply's voice, and what its thinker was told after the question.
    fn delivery(&self) -> (Option<usize>, String) {
        let Some(Job::Reply(reply)) = self.jobs.iter().rfind(|job| matches!(job, Job::Reply(_))) else { panic!() };
        (reply.delivery.map(|own| own.voice), self.prompt().last().unwrap().replace(QUESTION, "").trim().into())
    }
}

#[test]
fn the_voice_and_the_thinker_follow_the_caller_and_the_speculation_is_still_used() {
    let mut world = World { words: QUESTION, ..World::new(openai()) };
    let turns = [("de", 1, "Answer in German."), ("en", 0, ""), ("es", 0, "Answer in English."), ("en", 0, "")];
    for (count, (language, voice, note)) in (1..).zip(turns) {
        world.language = language;
        world.append(&[&SPEECH[..], &silence(250)].concat());
        world.finish_jobs();
        world.append(&silence(500));
        assert_eq!((world.delivery(), world.replies_submitted()), ((Some(voice), note.into()), count));
        assert_eq!(world.story(), "started committed opened completed");
        assert!(world.prompt().iter().rev().skip(1).all(|earlier| [QUESTION, REPLY].contains(earlier)));
        world.wait(6000);
    }
}

#[test]
fn a_response_that_opened_before_the_transcript_changes_its_voice_but_not_its_rate() {
    let mut world = World { words: QUESTION, language: "de", ..World::new(manual()) };
    world.append(&SPEECH);
    [commit(), respond()].into_iter().for_each(|command| world.send(command));
    world.finish_jobs();
    let Some((Event::ResponseDone(done), _)) = world.events.last() else { panic!() };
    assert_eq!((done.voice.as_deref(), done.playback.sent_ms), (Some("german"), 2500));
    assert!(!world.events.iter().any(|(event, _)| matches!(event, Event::Audio(delta) if delta.rate != MODEL_RATE)));
}

#[test]
fn the_configs_language_and_a_default_voice_that_is_not_english_both_count() {
    use crate::engine::Voice;
    let change: [fn(&mut Capabilities); 2] = [
        |own| own.default_language = Some("de".into()),
        |own| own.voices[0] = Voice { language: Some("es".into()), ..own.voices[0].clone() },
    ];
    let cases = [("en", 1, "Answer in German."), ("es", 0, "Answer in Spanish.")];
    for (change, (language, voice, note)) in change.into_iter().zip(cases) {
        let world = World::with_capabilities(manual(), Default::default(), change);
        let mut world = World { words: QUESTION, language, ..world };
        world.append(&SPEECH);
        [commit(), respond()].into_iter().for_each(|command| world.send(command));
        world.finish_jobs();
        assert_eq!(world.delivery(), (Some(voice), note.into()));
    }
}

#[test]
fn a_named_voice_a_written_reply_and_one_outside_the_conversation_are_left_alone() {
    let cases = [
        (ResponseOptions { voice: Some("marin".into()), ..Default::default() }, Some(1), "Answer in German."),
        (ResponseOptions { voice: Some("voice".into()), ..Default::default() }, Some(0), ""),
        (ResponseOptions { modality: Some(Modality::Text), ..Default::default() }, None, ""),
        (ResponseOptions { out_of_band: true, ..Default::default() }, Some(0), ""),
    ];
    for (options, voice, note) in cases {
        let mut world = World { words: QUESTION, language: "de", ..World::new(manual()) };
        world.append(&SPEECH);
        [commit(), Command::CreateResponse(options.into())].into_iter().for_each(|command| world.send(command));
        world.finish_jobs();
        assert_eq!(world.delivery(), (voice, note.into()));
    }
}
