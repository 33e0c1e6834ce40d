//! One race or pitfall each.

use super::*;

/// A session whose first reply is complete, and has been playing for two and a half words.
fn in_mid_reply(settings: Settings) -> (World, String) {
    let mut world = World::new(settings);
    world.say("First question.");
    let item_id = world.latest_item();
    assert!(world.story().contains("opened completed"));
    world.wait(2500);
    (world, item_id)
}

fn with_detection(detection: TurnDetection) -> Settings {
    Settings { turn_detection: Some(detection), ..openai() }
}

#[test]
fn speech_after_response_done_still_interrupts_and_history_keeps_what_was_heard() {
    let (mut world, _) = in_mid_reply(openai());
    world.say("Wait.");
    assert_eq!(world.story(), "started cut[one two] committed opened completed");
    assert_eq!(world.prompt(), ["First question.", "one two", "Wait."]);
}

#[test]
fn speech_after_playback_interrupts_nothing() {
    let (mut world, _) = in_mid_reply(openai());
    world.wait(3000);
    world.say("Yes.");
    assert_eq!(world.story(), "started committed opened completed");
    assert_eq!(world.prompt(), ["First question.", REPLY, "Yes."]);
}

#[test]
fn a_backchannel_a_noise_and_our_own_words_neither_stop_the_reply_nor_get_an_answer() {
    for words in ["Mm-hmm.", "", "two three four"] {
        let (mut world, _) = in_mid_reply(openai());
        world.say(words);
        world.wait(20_000);
        world.finish_jobs();
        assert_eq!(world.story(), "", "{words}");
    }
}

#[test]
fn without_the_filter_any_speech_interrupts_with_no_verdict() {
    let mut world = World::with_config(openai(), config::Session { backchannel_filter: false, ..Default::default() });
    world.say("First question.");
    world.story();
    world.append(&SPEECH);
    assert_eq!(world.story(), "started cut[]");
}

#[test]
fn barge_in_cancel_and_truncate_cut_one_item_once() {
    let mut world = World::new(openai());
    world.append(&[&SPEECH[..], &silence(700)].concat());
    while !world.events.iter().any(|(event, _)| matches!(event, Event::Audio(_))) {
        world.deliver(1);
    }
    let (item_id, late) = (world.latest_item(), std::mem::take(&mut world.reports));
    world.story();
    world.wait(300);
    world.append(&SPEECH);
    world.finish_jobs();
    world.reports.extend(late);
    world.send(cancel());
    world.send(Command::TruncateItem { item_id, content_index: 0, audio_end_ms: 99_000 });
    world.finish_jobs();
    assert!(
        world
            .events
            .iter()
            .any(|(event, stamp)| matches!(event, Event::ItemTruncated { audio_end_ms: 1000, .. }) && stamp.epoch == 1)
    );
    assert_eq!(world.story(), "started cancelled cut[] ResponseNotActive");
    world.say("Go on.");
    assert_eq!(world.prompt()[1], "one");
}

#[test]
fn a_caller_who_resumes_before_the_reply_gets_one_answer_to_both_parts() {
    let mut world = World::new(openai());
    world.append(&[&SPEECH[..], &silence(700), &SPEECH, &silence(700)].concat());
    world.finish_jobs();
    assert_eq!(world.story(), "started committed started committed opened completed");
    assert_eq!(world.prompt().len(), 2);
}

#[test]
fn a_reply_waits_for_a_doubtful_sound_and_then_carries_on() {
    let mut world = World::new(openai());
    world.append(&[&SPEECH[..], &silence(700)].concat());
    world.deliver_until("opened");
    world.words = "";
    world.append(&SPEECH);
    world.finish_jobs();
    assert!(world.events.is_empty());
    world.append(&silence(400));
    world.finish_jobs();
    assert_eq!(world.story(), "completed");
}

#[test]
fn a_reply_that_may_not_be_interrupted_is_followed_by_the_answer() {
    let (mut world, _) =
        in_mid_reply(with_detection(TurnDetection { interrupt_response: false, ..Default::default() }));
    world.say("Second question.");
    assert_eq!(world.story(), "started committed opened completed");
    assert_eq!(world.prompt()[1], REPLY);
}

#[test]
fn a_turn_keeps_its_padding() {
    let starts = [0, 300].map(|prefix_padding_ms| {
        let mut world = World::new(with_detection(TurnDetection { prefix_padding_ms, ..Default::default() }));
        world.append(&silence(1000));
        world.say("Hello.");
        let Some((Event::SpeechStarted { audio_start_ms, .. }, _)) = world.events.first() else { panic!() };
        let Some(Job::Hear(heard)) = world.jobs.first() else { panic!() };
        (*audio_start_ms, heard.samples.len())
    });
    assert_eq!((starts[0].0 - starts[1].0, starts[1].1 - starts[0].1), (300, 4800));
}

#[test]
fn a_sound_with_no_words_gets_no_reply_and_the_idle_timer_runs_on() {
    let (mut world, _) =
        in_mid_reply(with_detection(TurnDetection { idle_timeout_ms: Some(5000), ..Default::default() }));
    world.wait(3000);
    world.say("");
    world.wait(4900);
    assert_eq!(world.story(), "started committed");
    world.wait(200);
    world.finish_jobs();
    assert_eq!(world.story(), "idle committed opened completed");
}

#[test]
fn a_timer_ends_a_turn_whose_audio_stops() {
    let mut world = World::new(openai());
    SPEECH[..SPEECH.len() * 2 / 3].chunks(333).for_each(|packet| world.append(packet));
    world.wait(400);
    assert_eq!(world.story(), "started");
    world.wait(400);
    assert_eq!(world.story(), "committed");
}

#[test]
fn a_manual_commit_after_the_detectors_makes_one_turn_and_one_reply() {
    let mut world = World::new(openai());
    world.append(&[&SPEECH[..], &silence(900)].concat());
    world.send(commit());
    world.send(respond());
    world.finish_jobs();
    assert_eq!(world.story(), "started committed opened completed");
}

#[test]
fn cancel_then_create_succeeds_and_a_cancel_does_not_pass_a_create() {
    let mut world = World::new(with_detection(TurnDetection { semantic: Some(Eagerness::Auto), ..Default::default() }));
    // The pause needs a verdict, so everything after it waits.
    world.append(&[&SPEECH[..], &silence(300)].concat());
    [respond(), cancel(), respond()].into_iter().for_each(|command| world.send(command));
    world.finish_jobs();
    assert_eq!(world.story(), "started committed opened cancelled cut[] opened completed");
}

#[test]
fn a_cancel_passes_audio_that_waits_for_a_verdict() {
    let (mut world, _) = in_mid_reply(openai());
    world.append(&[&SPEECH[..], &silence(3000)].concat());
    world.send(Command::ClearOutput { response_id: None });
    assert_eq!(world.story(), "cut[one two]");
}

#[test]
fn one_reply_is_audible_at_a_time_and_speech_stops_them_all() {
    let mut world = World::new(openai());
    world.send(respond());
    world.send(Command::CreateResponse(ResponseOptions { out_of_band: true, ..Default::default() }.into()));
    world.deliver(3);
    assert_eq!((world.story().as_str(), world.jobs.len()), ("opened opened", 1));
    world.reports.clear();
    world.append(&SPEECH);
    world.finish_jobs();
    assert_eq!(world.story(), "started cancelled cut[] cancelled cut[]");
}

#[test]
fn in_native_mode_a_decision_follows_every_commit() {
    let after_commit = |prepare: fn(&mut World)| {
        let mut world = World::new(duplex(Mode::Native));
        prepare(&mut world);
        world.story();
        world.send(commit());
        world.finish_jobs();
        world.story()
    };
    assert_eq!(after_commit(|world| world.append(&SPEECH)), "committed opened completed settled");
    assert_eq!(after_commit(|world| world.append(&SPEECH[..1280 * 8])), "committed opened completed settled");
    assert_eq!(after_commit(|world| world.append(&silence(160))), "empty listen settled");
    assert_eq!(after_commit(|world| world.send(Command::BargeIn)), "empty listen settled");
    let with_open_reply = |world: &mut World| {
        world.append(&[&SPEECH[..], &silence(800)].concat());
        world.deliver_until("opened");
    };
    assert_eq!(after_commit(with_open_reply), "empty completed listen settled");
}

#[test]
fn in_native_mode_a_turn_that_ends_before_an_answered_commit_settles_gets_a_decision_too() {
    let turn_detection = Some(TurnDetection { interrupt_response: false, ..Default::default() });
    let mut world = World::new(Settings { turn_detection, ..duplex(Mode::Native) });
    world.append(&SPEECH);
    world.send(commit());
    // This answers the commit, and the turn's own reply then keeps it from settling.
    world.send(Command::CreateResponse(ResponseOptions { out_of_band: true, ..Default::default() }.into()));
    world.story();
    world.deliver_until("opened");
    world.append(&[&SPEECH[..], &silence(800)].concat());
    world.deliver_until("committed");
    world.send(cancel());
    world.finish_jobs();
    assert_eq!(world.story(), "cancelled cut[] listen settled");
}

#[test]
fn a_commit_during_a_reply_is_deferred_and_a_cancel_discards_it() {
    for (then, story) in [(None, "completed opened completed settled"), (Some(cancel()), "cancelled cut[] settled")] {
        let mut world = World::new(duplex(Mode::Turns));
        for _ in 0..2 {
            world.append(&SPEECH);
            world.send(Command::Commit(Commit { create_response: true, ..Commit::default() }));
        }
        assert_eq!(world.story(), "started committed opened started deferred");
        then.into_iter().for_each(|command| world.send(command));
        world.finish_jobs();
        assert_eq!(world.story(), story);
    }
}

#[test]
fn a_reply_that_will_be_played_after_another_is_written_knowing_all_of_it() {
    let ack = Command::AckPlayback(PlaybackAck { played_ms: 1000, committed_ms: 1000, ..Default::default() });
    let ask = |world: &mut World| {
        world.append(&SPEECH);
        world.send(Command::Commit(Commit { create_response: true, ..Commit::default() }));
    };
    let cases = [
        (true, None, REPLY),
        (true, Some(ack.clone()), REPLY),
        (false, None, REPLY),
        (false, Some(ack), "one"),
        (false, Some(Command::BargeIn), "one two"),
    ];
    for (is_deferred, command, known) in cases {
        let mut world = World::new(duplex(Mode::Turns));
        ask(&mut world);
        while world.reports.len() > usize::from(is_deferred) {
            world.deliver(1);
        }
        world.wait(2500);
        command.into_iter().for_each(|command| world.send(command));
        ask(&mut world);
        world.finish_jobs();
        assert_eq!(world.story().contains("deferred"), is_deferred);
        assert_eq!(world.prompt(), [world.words, known, world.words]);
    }
}

#[test]
fn cancelling_the_old_reply_does_not_cost_the_next_question_its_answer() {
    let mut world = World::new(openai());
    world.append(&[&SPEECH[..], &silence(700)].concat());
    world.send(cancel());
    world.finish_jobs();
    assert_eq!(world.story(), "started committed ResponseNotActive opened completed");
}

#[test]
fn a_commit_after_the_detector_is_switched_off_is_a_turn() {
    let (mut world, _) = in_mid_reply(openai());
    world.send(Command::Update(SettingsPatch { turn_detection: Change::Replace(None), ..Default::default() }.into()));
    world.append(&silence(300));
    world.send(commit());
    assert_eq!(world.story(), "committed");
}

#[test]
fn a_hint_stays_with_its_own_sound() {
    let hinted = |samples: &[f32], words: &str| {
        let hints = Hints { transcript: Some(words.into()), ..Hints::default() };
        Command::Append(Append { audio: Encoding::F32.encode(samples), hints, ..Append::default() })
    };
    let (mut world, _) = in_mid_reply(duplex(Mode::Native));
    world.words = "Yeah.";
    world.send(hinted(&SPEECH[..SPEECH.len() / 2], "yeah"));
    world.append(&silence(500));
    world.finish_jobs();
    world.say("Wait.");
    assert_eq!(world.prompt().last(), Some(&"Wait."));

    let mut world = World::new(duplex(Mode::Turns));
    world.append(&SPEECH[..256 * 40]);
    [hinted(&[], "Hinted."), commit()].into_iter().for_each(|command| world.send(command));
    world.append(&SPEECH);
    [commit(), respond()].into_iter().for_each(|command| world.send(command));
    world.finish_jobs();
    assert_eq!(world.prompt(), ["Hinted.", "Tell me more."]);
}

#[test]
fn a_statement_that_sounds_unfinished_is_waited_for_and_a_question_is_not() {
    for (words, intonation, story) in [
        ("I went to the shop.", 0.9, "started committed opened completed"),
        ("I went to the shop.", 0.1, "started"),
        ("Where is the shop?", 0.1, "started committed opened completed"),
    ] {
        let semantic = Some(Eagerness::Auto);
        let mut world = World::new(with_detection(TurnDetection { semantic, ..Default::default() }));
        world.intonation = intonation;
        world.say(words);
        assert_eq!(world.story(), story, "{words} {intonation}");
    }
}

#[test]
fn a_reply_whose_word_times_are_forgotten_refuses_a_truncation() {
    let (mut world, first) = in_mid_reply(openai());
    let mut truncate_after = |replies: usize| {
        for _ in 0..replies {
            world.send(respond());
            world.finish_jobs();
            world.wait(6000);
        }
        world.story();
        world.send(Command::TruncateItem { item_id: first.clone(), content_index: 0, audio_end_ms: 1000 });
        world.story()
    };
    assert_eq!(truncate_after(crate::session::playback::MAX_SPOKEN - 1), "");
    assert_eq!(truncate_after(1), "InvalidValue");
}

#[test]
fn a_response_follows_a_living_item_once_the_one_before_it_is_deleted() {
    let (mut world, reply) = in_mid_reply(duplex(Mode::Native));
    world.wait(6000);
    world.append(&SPEECH);
    world.send(commit());
    while !world.events.iter().any(|(event, _)| matches!(event, Event::ResponseOpened(_))) {
        world.deliver(1);
    }
    let before = |world: &World| {
        world.events.iter().rev().find_map(|(event, _)| match event {
            Event::ResponseOpened(response) | Event::ResponseDone(response) => response.previous_item_id.clone(),
            _ => None,
        })
    };
    world.send(Command::DeleteItem { item_id: before(&world).unwrap() });
    world.finish_jobs();
    assert_eq!(before(&world), Some(reply));
}
