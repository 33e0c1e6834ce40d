use super::*;

/// What it waits for, and then what it would say.
fn understood(text: &str) -> String {
    let Alert { trigger, remark, repeats, may_be_a_question, .. } = match parse(text, true) {
        Some(Request::Alert(alert)) => alert,
        other => return format!("{other:?}"),
    };
    let waits = match trigger {
        Trigger::Heard(phrases) => format!("hear {}", phrases.join("/")),
        Trigger::Seen(Visual { subject: Subject::Darkness, wanted, .. }) => format!("dark {wanted}"),
        Trigger::Seen(Visual { subject: Subject::Thing(what) | Subject::Statement(what), wanted, is_change }) => {
            format!("{}{} {what}", if wanted { "see" } else { "miss" }, if is_change { " anew" } else { "" })
        }
    };
    format!("{waits}{}{}: {remark}", if repeats { ", always" } else { "" }, if may_be_a_question { "?" } else { "" })
}

#[test]
fn a_request_becomes_a_check_and_a_remark() {
    for (text, expected) in [
        ("Tell me when the bottle is gone.", "miss anew a bottle: The bottle is gone."),
        ("Let me know if someone says dumplings.", "hear dumplings: Someone said dumplings."),
        ("Could you alert me when you see an owl, please?", "see an owl: I see an owl."),
        ("WHEN MY KEYS DISAPPEAR FROM THE TABLE, SHOUT!", "miss anew keys: Your keys disappear from the table."),
        ("Ping me whenever anyone walks in.", "see anew a person, always: Someone walks in."),
        ("Watch the door. Tell me when it opens.", "see anew the door is open?: The door opens."),
        ("Notify me once the light turns green", "see anew the light is green?: The light turns green."),
        ("Let me know when the cat comes back.", "see anew a cat?: The cat comes back."),
        ("Let me know when the screen says done.", "see the screen says done?: The screen says done."),
        ("Remind me to call Ann when I leave.", "miss anew a person?: You leave. Time to call ann."),
        ("Say bingo if you hear the word seven or eleven.", "hear seven/eleven: Bingo."),
        ("Keep an eye out for a red bus.", "see a red bus: I see a red bus."),
        ("Tell me when. The dog appears.", "see anew a dog: The dog appears."),
        ("Warn me if somebody takes the laptop.", "miss anew a laptop: Somebody takes the laptop."),
        ("Let me know when you can’t see the ball any more.", "miss anew a ball: I can not see the ball."),
        ("Alert me when the gate shuts.", "miss anew the gate is open?: The gate shuts."),
        ("Wake me when the lights come on.", "dark false?: The lights come on."),
        ("Describe what happens.", "Some(Narrate)"),
        ("Please tell me what the cook does as the video plays", "Some(Narrate)"),
        ("Okay, stop watching now.", "Some(Stop)"),
        ("Never mind.", "Some(Stop)"),
        ("Thanks, that's enough.", "Some(Hush)"),
        ("Stop it!", "Some(Hush)"),
        ("Could you stop narrating, please?", "Some(Stop)"),
        ("No need to let me know when the bottle is gone.", "Some(Stop)"),
        ("Never mind, tell me when the cat appears.", "see anew a cat: The cat appears."),
        ("Tell me if the light turns red.", "see anew the light is red?: The light turns red."),
        ("Tell me when the dog jumps on the bed.", "see the dog jumps on the bed?: The dog jumps on the bed."),
        ("Tell me when the plane takes off.", "see the plane takes off?: The plane takes off."),
        ("When someone says dumplings in the video, repeat it.", "hear dumplings: Someone said dumplings."),
        ("Remind me after the man leaves.", "miss anew a man?: The man leaves."),
        ("Please provide a real-time description of the video.", "Some(Narrate)"),
    ] {
        assert_eq!(understood(text), expected, "{text}");
    }
}

#[test]
fn ordinary_talk_is_no_request() {
    for text in [
        "Tell me when the Second World War ended.",
        "Can you tell me when Mozart was born?",
        "Tell me if this shirt is blue.",
        "Tell me when to plant tulips.",
        "Describe what happens on a farm during one year.",
        "Describe what you see.",
        "Can you tell me if there is life on Mars?",
        "Why do people yell when they are angry?",
        "What should I do if my kids shout?",
        "When you meet someone in Japan, how do you say hello?",
        "Explain photosynthesis. Let me know if you need more details.",
        "Let me know if you can hear me.",
        "Explain how GPS works in real time.",
        "Drop an egg in vinegar and tell me what happens.",
        "Never mind the dog, we are late.",
        "Stop the car, I want to get out!",
        "My dog barks whenever someone knocks.",
        "If I mix red and blue, what do I get?",
        "What do you say when someone sneezes?",
        "",
    ] {
        assert_eq!(understood(text), "None", "{text}");
        assert!(Reading::of("1", text).is_none(), "{text}");
    }
}

#[test]
fn a_word_is_announced_once_however_often_its_turn_is_transcribed() {
    let mut watch = Watch::default();
    assert!(watch.heed("1", "Tell me every time someone says dumplings.", true, View::Blind));
    let mut told = |transcripts: &[&str]| {
        let count = transcripts.iter().filter(|transcript| {
            watch.overhear(transcript);
            watch.remarks.pop_front().is_some()
        });
        let count = count.count();
        watch.end_turn();
        count
    };
    assert_eq!(told(&["Take it to the dump.", "Let me know if someone says dumplings."]), 0);
    assert_eq!(told(&["One dumpling,", "One dumpling, please."]), 1);
    assert_eq!(told(&["Dump lings!"]), 1);
}

#[test]
fn only_a_swing_across_the_line_is_an_event() {
    let events = |wanted, is_change, answers: &[f32]| -> Vec<usize> {
        let (visual, mut lookout) =
            (Visual { subject: Subject::Thing(String::new()), wanted, is_change }, Lookout::default());
        (0..answers.len()).filter(|&index| lookout.has_happened(&visual, answers[index])).collect()
    };
    assert_eq!(events(true, false, &[-1.5, 0.2, 4.0, 4.5, -3.0, 4.0]), [2, 5]);
    assert_eq!(events(true, false, &[-4.0, -2.5, -0.6, -3.0]), [0; 0]);
    assert_eq!(events(true, false, &[-2.6, -2.7, 0.3, 0.3]), [2]);
    assert_eq!(events(true, false, &[5.0, 5.0]), [0]);
    assert_eq!(events(true, true, &[5.0, -3.0, 5.0]), [2]);
    assert_eq!(events(false, true, &[-3.0, -5.0, 4.0, 2.0, -3.0]), [4]);
}

#[test]
fn a_count_is_an_event_only_in_the_wanted_direction_and_while_it_is_small() {
    let events = |upwards, answers: &[&str]| -> Vec<usize> {
        let mut tally = Tally::default();
        (0..answers.len()).filter(|&index| tally.is_useful() && tally.has_moved(answers[index], upwards)).collect()
    };
    assert_eq!(events(false, &["3.", "3.", "Two.", "3.", "0.", "1."]), [2, 5]);
    assert_eq!(events(true, &["3.", "2.", "2.", "3."]), [3]);
    assert_eq!(events(false, &["2.", "2.", "3.", "2."]), [0; 0]);
    assert_eq!(events(false, &["12.", "4.", "3."]), [0; 0]);
}

#[test]
fn a_reading_stands_only_if_it_is_about_something_that_the_user_named() {
    let remark = |answer: &str| {
        let mut reading = Reading::of("1", "Flag it when one of the cups goes walkabout.").unwrap();
        reading.answer = answer.into();
        reading.alert().map(|alert| alert.remark)
    };
    assert_eq!(remark(" later: cup is removed\nUser: What").as_deref(), Some("The cup is removed."));
    assert_eq!(["later: wallet is removed", "now", "later: ", ""].map(remark), [None, None, None, None]);
}

#[test]
fn narration_does_not_repeat_itself() {
    let mut narration = Narration::default();
    let captions = [
        "The image shows a cat on a table. It is",
        "A cat is on the table.",
        "A cat and a dog on a table, suggesting peace.",
        "",
    ];
    let said: Vec<_> = captions.into_iter().filter_map(|caption| narration.tell(caption)).collect();
    assert_eq!(said, ["A cat on a table.", "A cat and a dog on a table."]);
}
