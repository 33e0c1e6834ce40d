//! Live video and standing requests. A picture here is one level of grey, and the scripted thinker says yes to bright ones.

use super::*;
use crate::engine::Urgency;
use crate::media::picture::tests::grey;

impl World {
    /// A frame, with the 80 ms of audio that follow it.
    fn show(&mut self, level: u8) {
        let audio = Encoding::F32.encode(&silence(80));
        self.send(Command::Append(Append { audio, frames: vec![grey(level)], ..Append::default() }));
    }

    fn write(&mut self, text: &str) {
        let item = NewItem { id: None, kind: ItemKind::Message(Role::User), content: vec![NewPart::Text(text.into())] };
        self.send(Command::CreateItem { item, place: Place::End });
    }

    fn encoded(&self) -> Vec<(u8, Urgency)> {
        self.jobs
            .iter()
            .filter_map(|job| if let Job::See(pixels, urgency) = job { Some((pixels.rgb[0], *urgency)) } else { None })
            .collect()
    }

    /// The pictures in the latest reply's prompt.
    fn shown(&self) -> Vec<u8> {
        let reply = self.jobs.iter().rev().find_map(|job| if let Job::Reply(reply) = job { Some(reply) } else { None });
        reply
            .unwrap()
            .messages
            .iter()
            .flat_map(|message| &message.media)
            .map(|embeddings| embeddings.row(0)[0] as u8)
            .collect()
    }

    fn said(&mut self) -> Vec<String> {
        let done = self
            .events
            .drain(..)
            .filter_map(|(event, _)| if let Event::ResponseDone(done) = event { Some(done) } else { None });
        done.map(|response| response.text().into()).collect()
    }
}

#[test]
fn the_newest_frame_wins_and_the_rest_are_counted() {
    let mut world = World::new(openai());
    world.show(0);
    world.deliver(1);
    [40, 80, 120].into_iter().for_each(|level| world.show(level));
    world.finish_jobs();
    world.show(121);
    world.finish_jobs();
    assert_eq!(world.encoded(), [(0, Urgency::Ahead), (120, Urgency::Ahead)]);
    assert!(matches!(world.jobs.last(), Some(Job::Prefill(_))));

    world.write("What is this?");
    world.send(respond());
    world.finish_jobs();
    let Some((Event::ResponseDone(done), _)) = world.events.last() else { panic!() };
    assert_eq!(done.frames, FrameCounts { received: 5, seen: 2, unchanged: 1, dropped: 2 });
    assert_eq!(world.shown(), [120]);
}

#[test]
fn a_question_takes_the_frame_of_its_own_moment_and_gives_up_an_older_one() {
    let mut world = World::new(openai());
    world.show(0);
    world.deliver(1);
    world.show(200);
    world.write("What is this?");
    world.send(respond());
    world.finish_jobs();
    assert_eq!(world.encoded(), [(0, Urgency::Ahead), (200, Urgency::Awaited)]);
    assert_eq!(world.shown(), [200]);

    world.wait(31_000);
    world.write("And with the camera off?");
    world.send(respond());
    assert!(world.shown().is_empty());
}

#[test]
fn a_camera_that_is_turned_off_is_shown_only_to_the_question_that_came_before() {
    let mut world = World::new(openai());
    world.show(200);
    world.write("What is this?");
    world.send(respond());
    world.send(Command::EndVideo);
    world.finish_jobs();
    assert_eq!(world.shown(), [200]);

    for frame in [None, Some(200), Some(40)] {
        world.send(Command::EndVideo);
        frame.into_iter().for_each(|level| world.show(level));
        world.write("And now?");
        world.send(respond());
        world.finish_jobs();
        assert_eq!(world.shown(), Vec::from_iter(frame));
    }
}

#[test]
fn a_request_is_not_checked_against_a_frame_from_before_the_camera_was_off() {
    let mut world = World::new(Settings { speak_first: Some(true), ..openai() });
    world.show(255);
    world.finish_jobs();
    world.send(Command::EndVideo);
    world.write("Let me know if you see a lamp.");
    let remarks = [0, 255].map(|level| {
        world.show(level);
        world.finish_jobs();
        world.said().len()
    });
    assert_eq!(remarks, [0, 1]);
}

#[test]
fn a_frame_waits_behind_the_audio_that_came_before_it() {
    let detection = Some(TurnDetection { semantic: Some(Eagerness::Auto), ..TurnDetection::default() });
    let mut world = World::new(Settings { turn_detection: detection, ..openai() });
    world.append(&[&SPEECH[..], &silence(2000)].concat());
    world.show(90);
    assert!(world.thumbnails.is_empty());
    world.finish_jobs();
    assert_eq!(world.encoded().len(), 1);
    assert!(world.shown().is_empty());
}

#[test]
fn a_request_outlasts_other_speech_and_draws_one_remark() {
    let mut world = World::new(duplex(Mode::Native));
    world.show(0);
    world.say("Tell me when you see a lamp.");
    assert_eq!(world.said(), ["Okay, I will let you know."]);
    world.show(60);
    world.say("Stop the car, I want to get out.");
    assert!(world.said().is_empty());

    world.show(250);
    world.send(commit());
    assert!(!world.story().ends_with("empty listen"), "the commit was answered before its last frame was checked");
    world.finish_jobs();
    assert_eq!(world.said(), ["I see a lamp."]);
    for level in [0, 255] {
        world.show(level);
        world.finish_jobs();
    }
    assert!(world.said().is_empty());
}

#[test]
fn a_request_can_be_ended_and_is_taken_only_where_it_is_wanted() {
    for (settings, words, remarks) in [
        (duplex(Mode::Native), &[][..], 1),
        (duplex(Mode::Native), &["Never mind."], 0),
        (openai(), &[], 0),
        (Settings { speak_first: Some(true), ..openai() }, &[], 1),
    ] {
        let mut world = World::new(settings);
        ["Let me know if you see a lamp."].iter().chain(words).for_each(|text| world.write(text));
        world.show(255);
        world.finish_jobs();
        assert_eq!(world.said().len(), remarks, "{words:?}");
    }
}

#[test]
fn only_the_newest_images_stay_in_the_prompt() {
    let mut world = World::new(openai());
    for level in 1..=10 {
        let item =
            NewItem { id: None, kind: ItemKind::Message(Role::User), content: vec![NewPart::Image(grey(level))] };
        world.send(Command::CreateItem { item, place: Place::End });
    }
    world.send(respond());
    world.finish_jobs();
    assert_eq!(world.shown(), [3, 4, 5, 6, 7, 8, 9, 10]);
}

#[test]
fn with_no_camera_a_doubtful_request_is_answered_as_a_question_and_lapses() {
    let mut world = World::new(duplex(Mode::Native));
    for words in ["Tell me when the next train leaves.", "Hello there."] {
        world.say(words);
        world.wait(6000);
        assert_eq!(world.said(), [REPLY]);
    }
    for level in [255, 0] {
        world.show(level);
        world.finish_jobs();
    }
    assert!(world.said().is_empty());
}

#[test]
fn a_word_that_was_listened_for_draws_its_remark_and_no_answer_and_a_bare_stop_ends_nothing() {
    let mut world = World::new(duplex(Mode::Native));
    world.write("Let me know if someone says dumplings.");
    world.say("Stop it!");
    world.say("I love dumplings.");
    assert_eq!(world.said(), ["Someone said dumplings."]);
}

#[test]
fn remarks_that_are_due_together_all_come_before_the_last_decision() {
    let mut world = World::new(Settings { report_settled: true, ..duplex(Mode::Native) });
    ["Tell me when you see a lamp.", "Tell me when you see the sun."].into_iter().for_each(|text| world.write(text));
    world.show(255);
    world.send(commit());
    world.finish_jobs();
    assert!(world.story().ends_with("opened completed opened completed settled"));
}

#[test]
fn a_turn_whose_audio_stops_ends_though_the_camera_runs_on() {
    let mut world = World::new(openai());
    world.append(&SPEECH);
    for _ in 0..6 {
        world.send(Command::Append(Append { frames: vec![grey(0)], ..Append::default() }));
        world.wait(500);
    }
    assert_eq!(world.story(), "started committed");
}

#[test]
fn a_request_whose_checks_keep_failing_ends_with_an_error() {
    let mut world = World::new(duplex(Mode::Native));
    world.write("Let me know if you see a lamp.");
    world.story();
    let errors = [0, 60, 0, 255].map(|level| {
        world.show(level);
        while !world.reports.is_empty() || !world.thumbnails.is_empty() {
            let verdicts = world.reports.iter_mut().filter(|progress| matches!(progress.report, Report::Odds(_)));
            verdicts
                .for_each(|progress| progress.report = Report::Failed(engine::JobError::Remote("no verdict".into())));
            world.deliver(1);
        }
        world.story().contains("Engine")
    });
    assert_eq!(errors, [false, false, true, false]);
}
