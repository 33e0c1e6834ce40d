//! What hearing is told, and the order of its results.

use super::*;

fn listing(languages: &[&str]) -> Command {
    let languages = languages.iter().map(|&code| code.into()).collect();
    let transcription = Transcription { languages, keywords: vec!["Antiphon".into()], ..Default::default() };
    Command::Update(SettingsPatch { transcription: Change::Replace(Some(transcription)), ..Default::default() }.into())
}

#[test]
fn hearing_is_given_the_keywords_and_held_to_the_languages() {
    let mut world = World::new(openai());
    world.say("Tell me more.");
    world.wait(6000);
    world.send(listing(&["de-AT", "es", "DE"]));
    world.say("Ja.");
    let engine::Utterance { language, likely_language, languages, keywords, .. } = world.last_heard();
    assert_eq!((language, likely_language.as_deref()), (&None, Some("de")));
    assert_eq!((languages.join(" "), keywords.join(" ")), ("de es".into(), "Antiphon".into()));

    world.wait(6000);
    world.story();
    [&["es"][..], &["es", "xx"]].into_iter().for_each(|codes| world.send(listing(codes)));
    assert_eq!(world.story(), "InvalidValue");
    world.say("Sí.");
    assert_eq!(world.last_heard().language.as_deref(), Some("es"));
}

#[test]
fn transcripts_and_failures_come_in_item_order_whichever_is_ready_first() {
    let mut world = World::new(Settings { mode: Mode::Transcription, ..manual() });
    for (audio, is_broken) in [(&SPEECH[..], false), (&SPEECH[..], true), (&silence(500)[..], false)] {
        world.is_broken = is_broken;
        world.append(audio);
        world.send(commit());
    }
    world.reports.make_contiguous().sort_by_key(|progress| std::cmp::Reverse(progress.job));
    world.finish_jobs();
    let (mut committed, mut ended) = (Vec::new(), Vec::new());
    for (event, _) in &world.events {
        match event {
            Event::Committed(Committed { item, .. }) => committed.push(item.id.as_str()),
            Event::Transcribed { item_id, transcript, .. } => ended.push((item_id.as_str(), transcript.as_str())),
            Event::TranscriptionFailed { item_id, .. } => ended.push((item_id.as_str(), "failed")),
            _ => {}
        }
    }
    assert_eq!(ended, Vec::from_iter(committed.into_iter().zip(["Tell me more.", "failed", ""])));
    assert_eq!(ended.len(), 3);
}
