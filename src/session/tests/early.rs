//! Work that is done before a turn has ended.

use super::*;

impl World {
    pub(super) fn replies_submitted(&self) -> usize {
        self.jobs.iter().filter(|job| matches!(job, Job::Reply(_))).count()
    }

    pub(super) fn last_heard(&self) -> &engine::Utterance {
        self.jobs.iter().rev().find_map(|job| if let Job::Hear(heard) = job { Some(heard) } else { None }).unwrap()
    }

    /// Speaks, and pauses for long enough that the engine is set to work, but not for long enough to end a turn.
    fn pause_after(&mut self, words: &'static str) {
        self.words = words;
        self.append(&[&SPEECH[..], &silence(250)].concat());
        self.finish_jobs();
    }
}

#[test]
fn a_reply_is_made_in_the_pause_unseen_and_is_sent_the_moment_that_the_turn_ends() {
    let mut world = World::new(openai());
    world.pause_after("Tell me more.");
    assert_eq!((world.events.len(), world.replies_submitted()), (1, 1));
    world.append(&silence(400));
    assert_eq!((world.story().as_str(), world.replies_submitted()), ("started committed opened completed", 1));
}

#[test]
fn a_speculation_is_not_used_once_anything_that_it_rests_on_has_changed() {
    let update = |patch: SettingsPatch| move |world: &mut World| world.send(Command::Update(patch.clone().into()));
    let changes: [&dyn Fn(&mut World); 5] = [
        &|world| world.pause_after("Tell me more about bees."),
        &|world| world.wait(6000),
        &update(SettingsPatch { instructions: Some(Some("Be rude.".into())), ..Default::default() }),
        &update(SettingsPatch { speed: Some(1.5), ..Default::default() }),
        &update(SettingsPatch { temperature: Some(Some(1.0)), ..Default::default() }),
    ];
    for change in changes {
        let mut world = World::new(manual());
        world.pause_after("Tell me more.");
        change(&mut world);
        [commit(), respond()].into_iter().for_each(|command| world.send(command));
        world.finish_jobs();
        assert_eq!((world.story().as_str(), world.replies_submitted()), ("committed opened completed", 2));
        assert_eq!(world.prompt(), [world.words]);
    }
}

#[test]
fn a_commit_uses_the_draft_unless_there_was_sound_after_it() {
    let hum: Vec<f32> = (0..3200).map(|n| 0.1 * (n as f32 * 0.02).sin()).collect();
    for (tail, story) in [(silence(200), "committed opened completed"), (hum, "committed opened")] {
        let mut world = World::new(manual());
        world.pause_after("Tell me more.");
        world.append(&tail);
        [commit(), respond()].into_iter().for_each(|command| world.send(command));
        assert_eq!(world.story(), story);
    }
}

#[test]
fn a_long_turn_is_transcribed_in_pieces_while_it_is_spoken() {
    for settings in [openai(), manual()] {
        let mut world = World::new(settings);
        world.words = "First part,";
        world.append(&[SPEECH.repeat(9 * SECOND / SPEECH.len() + 1), silence(200)].concat());
        world.finish_jobs();
        world.pause_after("second part.");
        assert!(world.last_heard().samples.len() < SPEECH.len() + SECOND);
        assert_eq!((world.last_heard().earlier.as_str(), &world.last_heard().prompt), ("First part,", &None));
        [commit(), respond()].into_iter().for_each(|command| world.send(command));
        assert_eq!(world.prompt(), ["First part, second part."]);
    }
}

#[test]
fn the_next_prompt_is_read_while_the_reply_is_heard() {
    let mut world = World::with_config(openai(), config::Session { spoken_history_tokens: 60, ..Default::default() });
    for _ in 0..12 {
        world.say("Tell me more.");
        let Some(Job::Reply(asked)) = world.jobs.iter().rfind(|job| matches!(job, Job::Reply(_))) else { panic!() };
        if let Some(Job::Prefill(read)) = world.jobs.iter().rfind(|job| matches!(job, Job::Prefill(_))) {
            assert_eq!(read.messages, asked.messages[..asked.messages.len() - 1]);
        }
        world.wait(200);
        assert!(matches!(world.jobs.last(), Some(Job::Prefill(read)) if read.messages.last().unwrap().text == REPLY));
        world.wait(6000);
    }
    assert!(world.prompt().len() < 10);
}

#[test]
fn neither_silence_nor_a_last_small_sound_is_transcribed_by_itself() {
    let long = SPEECH.repeat(9 * SECOND / SPEECH.len() + 1);
    for (first, last) in [([&silence(9000), &SPEECH[..]].concat(), &SPEECH[..]), (long, &SPEECH[..SECOND / 4])] {
        let mut world = World::new(manual());
        for part in [&first, last] {
            world.append(&[part, &silence(400)].concat());
            world.finish_jobs();
        }
        assert!(world.last_heard().samples.len() > first.len() + last.len() && world.last_heard().earlier.is_empty());
    }
}
