//! The append buffer's contracts.

use super::*;
use crate::pool::Priority;

fn strict(mode: Mode) -> World {
    World::with_config(duplex(mode), config::Session { strict_packets: true, ..Default::default() })
}

#[test]
fn every_ready_unit_is_released_and_the_last_is_padded() {
    for (unit_ms, whole) in [(80, 31), (1000, 2)] {
        let mut world = World::new(Settings { unit_ms, ..duplex(Mode::Native) });
        world.append(&[0.25; 40_000]);
        assert_eq!(world.story(), vec!["listen"; whole].join(" "));
        world.send(commit());
        let (last, size) = (world.taken.last().unwrap(), unit_ms as usize * 16);
        assert!(last.is_final && last.span == ((whole * size) as u64..40_000));
        assert_eq!(last.samples, [vec![0.25; 40_000 % size], vec![0.0; size - 40_000 % size]].concat());
        assert_eq!(world.dialogue.stamp().unit.unwrap().index, whole as u64);
    }
}

#[test]
fn audio_that_the_scheduler_has_no_room_for_waits_and_is_not_lost() {
    let mut world = World::new(openai());
    world.is_full = true;
    world.say("First.");
    let second = [&SPEECH[..], &silence(700)].concat();
    world.append(&second);
    world.wait(200);
    world.finish_jobs();
    assert!(world.taken.len() * 256 <= second.len() && world.jobs.is_empty());
    world.is_full = false;
    world.wait(100);
    world.finish_jobs();
    assert_eq!(world.story().matches("committed").count(), 2);
    assert!(world.taken.windows(2).all(|pair| pair[0].span.end == pair[1].span.start));
}

#[test]
fn the_strict_contract_refuses_a_bad_packet_and_changes_nothing() {
    let packet = |audio: Vec<u8>, rate| Command::Append(Append { audio, rate, ..Append::default() });
    let mut world = strict(Mode::Native);
    world.append(&[0.0; 1279]);
    for bad in [
        packet(vec![0; 5124], None),
        packet(vec![0; 6], None),
        packet(f32::NAN.to_le_bytes().into(), None),
        packet(vec![0; 4], Some(24_000)),
    ] {
        world.send(bad);
        assert_eq!(world.story(), "BadPacket");
    }
    world.append(&[]);
    world.append(&[0.0; 1280]);
    assert_eq!(world.story(), "listen");
    world.append(&[0.0]);
    assert_eq!(world.story(), "listen");
}

#[test]
fn the_strict_contract_takes_one_frame_at_a_commit_outside_native_mode() {
    let mut world = strict(Mode::Turns);
    world.append(&[0.5; 1280]);
    world.send(commit());
    assert!(world.story().starts_with("started committed"));
    world.append(&[0.5; 1280]);
    world.append(&[0.5]);
    world.send(commit());
    assert!(world.story().ends_with("CommitTooLong") && world.taken.len() == 1);
}

fn bytes(audio: &[u8]) -> Command {
    Command::Append(Append { audio: audio.into(), ..Append::default() })
}

/// The samples that the session takes, with a commit at the end.
fn taken(format: InputFormat, commands: impl IntoIterator<Item = Command>) -> Vec<f32> {
    let mut world = World::new(Settings { input_format: format, ..manual() });
    commands.into_iter().chain([commit()]).for_each(|command| world.send(command));
    assert!(!world.story().contains("BadAudio"));
    world.taken.iter().flat_map(|unit| &unit.samples[..(unit.span.end - unit.span.start) as usize]).copied().collect()
}

#[test]
fn a_stream_that_is_cut_within_samples_gives_the_same_samples() {
    for (codec, encoding, rate) in [(Codec::Pcm16, Encoding::Pcm16, 24_000), (Codec::F32, Encoding::F32, MODEL_RATE)] {
        let (format, audio) = (InputFormat { codec, rate }, encoding.encode(&SPEECH[4000..7000]));
        let whole = taken(format, [bytes(&audio)]);
        assert!(whole.len() >= 2000 && whole.iter().any(|sample| sample.abs() > 0.01));
        for size in [1, 3, 1001] {
            assert!(taken(format, audio.chunks(size).map(bytes)) == whole, "{codec:?} in pieces of {size}");
        }
    }
}

#[test]
fn a_partial_sample_outlasts_a_commit_but_not_a_clear_or_a_new_format() {
    let (format, audio) = (InputFormat { codec: Codec::Pcm16, rate: MODEL_RATE }, Encoding::Pcm16.encode(&[0.25, 0.5]));
    let update = |patch: SettingsPatch| Command::Update(patch.into());
    let rate = |rate| update(SettingsPatch { input_rate: Some(rate), ..Default::default() });
    for between in [commit(), rate(MODEL_RATE), rate(7), bytes(&[])] {
        assert_eq!(taken(format, [bytes(&audio[..3]), between, bytes(&audio[3..])]), [0.25, 0.5]);
    }
    assert_eq!(taken(format, [bytes(&[9]), Command::ClearInput, bytes(&audio)]), [0.25, 0.5]);
    assert_eq!(taken(format, [bytes(&[9]), rate(8000), rate(MODEL_RATE), bytes(&audio)]), [0.25, 0.5]);
}

#[test]
fn the_duplex_dialect_refuses_a_partial_sample() {
    let mut world = World::new(duplex(Mode::Turns));
    world.send(bytes(&[0; 6]));
    assert_eq!(world.story(), "BadAudio");
}

#[test]
fn a_bad_update_changes_nothing_not_even_the_format() {
    let mut world = World::new(duplex(Mode::Native));
    world.send(Command::Update(
        SettingsPatch { input_rate: Some(8000), speed: Some(99.0), ..Default::default() }.into(),
    ));
    world.append(&silence(80));
    assert_eq!(world.story(), "InvalidValue listen");
}

#[test]
fn a_turn_past_its_limit_is_refused_once_and_can_still_be_committed() {
    let config = config::Session { max_turn_s: 2.try_into().unwrap(), ..Default::default() };
    let mut world = World::with_config(Settings { turn_detection: None, ..openai() }, config);
    (0..5).for_each(|_| world.append(&SPEECH));
    world.send(commit());
    world.append(&SPEECH);
    world.send(commit());
    assert_eq!(world.story(), "InputBackpressure committed committed");
}

#[test]
fn a_duplex_microphone_may_stay_open_for_longer_than_a_turn() {
    let config = config::Session { max_turn_s: 15.try_into().unwrap(), ..Default::default() };
    let mut world = World::with_config(duplex(Mode::Turns), config);
    (0..4).for_each(|_| world.append(&silence(10_000)));
    world.append(&SPEECH);
    world.send(commit());
    assert_eq!(world.story(), "started committed");
}

fn unconverted(commands: &[Command]) -> World {
    let mut world = World::new(Settings { turn_detection: None, ..openai() });
    for command in commands {
        assert!(world.intake.push(Request { event_id: None, command: command.clone() }, world.now).is_none());
    }
    world
}

fn packet(samples: &[f32], rate: u32) -> Command {
    Command::Append(Append { audio: Encoding::F32.encode(samples), rate: Some(rate), ..Append::default() })
}

fn recorded(count: usize, samples: &[f32]) -> Command {
    let part = NewPart::Audio { audio: Encoding::F32.encode(samples), codec: None, rate: None, transcript: None };
    let item = NewItem { id: None, kind: ItemKind::Message(Role::User), content: vec![part; count] };
    Command::CreateItem { item, place: Place::End }
}

#[test]
fn only_long_conversions_leave_the_shared_thread() {
    let alternating = Vec::from_iter((0..100).map(|index| packet(&[0.0], 44_100 + index % 2)));
    for (commands, expected) in [
        (&[packet(&silence(20), 44_100)][..], None),
        (&[packet(&silence(1000), MODEL_RATE)], None),
        (&[packet(&silence(5000), MODEL_RATE)], Some(Priority::Live)),
        (&[packet(&silence(60_000), MODEL_RATE)], Some(Priority::Bulk)),
        (&alternating[..2], Some(Priority::Live)),
        (&alternating, Some(Priority::Bulk)),
        (&[recorded(1, &SPEECH)], Some(Priority::Live)),
        (&[recorded(16, &silence(5000))], Some(Priority::Bulk)),
    ] {
        let mut world = unconverted(commands);
        assert_eq!(world.intake.backlog(world.now), expected);
    }
}

#[test]
fn converting_in_steps_changes_no_input() {
    let mut commands = vec![packet(&SPEECH.repeat(5), 24_000), recorded(2, &SPEECH)];
    commands.extend(SPEECH.chunks(200).zip([8000, 48_000].into_iter().cycle()).map(|(some, rate)| packet(some, rate)));
    commands.push(commit());
    let [whole, stepped] = [false, true].map(|in_steps| {
        let (World { mut intake, now, .. }, mut inputs, mut steps) = (unconverted(&commands), Vec::new(), 0);
        loop {
            while in_steps && intake.backlog(now).is_some() {
                intake.convert();
                steps += 1;
            }
            let Some(input) = intake.next(now) else { return (inputs, steps) };
            intake.receive(Receipt::Taken(usize::MAX));
            intake.receive(Receipt::Ready);
            inputs.push(input);
        }
    });
    assert!(whole.0 == stepped.0 && whole.0.len() > 5);
    assert!(stepped.1 > SPEECH.len() / 200, "a step changed the rate more than once");
}

#[test]
fn a_cancel_passes_long_audio_at_once_and_that_audio_still_moves_the_clock() {
    let mut world = unconverted(&[packet(&vec![0.0; 24_000 * 299], 24_000), packet(&[0.0; 8], 8000)]);
    assert!(world.intake.push(Request { event_id: None, command: Command::CancelInput }, world.now).is_some());
    assert_eq!(world.intake.backlog(world.now), Some(Priority::Bulk));
    world.append(&silence(16));
    let Unit { span, frames, .. } = &world.taken[0];
    assert_eq!((span.start, frames[0].end % 256), (299 * 16_000 + 16, 0));
}

#[test]
fn a_seventeenth_recording_or_a_bad_one_refuses_its_item() {
    let mut world = World::new(openai());
    world.send(recorded(17, &[0.0]));
    world.send(recorded(1, &[f32::NAN]));
    assert!(world.story() == "InputBackpressure BadAudio" && world.jobs.is_empty());
    world.send(recorded(16, &[0.0]));
    assert_eq!(world.jobs.len(), 16);
}

#[test]
fn long_packets_in_real_time_do_not_split_a_turn() {
    let mut world = World::new(openai());
    for packet in [silence(1500), SPEECH.clone(), silence(2000)].concat().chunks(2 * SECOND) {
        world.wait(2000);
        world.append(packet);
    }
    assert_eq!(world.story(), "started committed");
}
