//! A client's bytes, through the append buffer and the session.

use super::*;

const DEPTH: usize = 64;

/// A byte that picks the dialect, and then a message on each line. A line of one letter is something that happens.
pub fn wire(bytes: &[u8]) {
    let Some((&choice, rest)) = bytes.split_first() else { return };
    let dialect = [Dialect::Ga, Dialect::Beta, Dialect::Duplex, Dialect::VideoChat][usize::from(choice % 4)];
    let server = ServerFacts { unit_ms: 80, can_reply: true, can_see: true, ..Default::default() }.into();
    let (wire, text) = (Wire { dialect, extensions: choice & 4 != 0, server }, String::from_utf8_lossy(rest));
    let (mut lines, mut settings) = (text.lines().take(64), wire.default_settings());
    if dialect == Dialect::VideoChat {
        let config =
            Message::parse(lines.next().unwrap_or_default(), dialect, DEPTH).and_then(|first| first.chat_config());
        let Ok(patch) = config else { return };
        settings = settings.patched(patch);
    }
    if crate::session::settings::check(&settings, &Capabilities::default()).is_err() {
        return;
    }
    // Resampling every reply would take most of the time.
    settings.output_format.rate = Some(MODEL_RATE);
    // No client could guess the ids that the session makes, so `@` and `$` stand for the latest item's and call's.
    let (mut world, mut latest) = (World::new(settings), [String::new(), String::new()]);
    for line in lines {
        match line {
            "s" => {
                let audio = Encoding::F32.encode(&[&SPEECH[..], &silence(600)].concat());
                let (codec, rate) = (Some(Codec::F32), Some(MODEL_RATE));
                world.send(Command::Append(Append { audio, codec, rate, ..Append::default() }));
            }
            "d" => world.deliver(1),
            "f" => world.deliver(100),
            "w" => world.wait(1500),
            line => {
                let line = line.replace('@', &latest[0]).replace('$', &latest[1]);
                commands(&line, dialect).into_iter().for_each(|command| world.send(command));
            }
        }
        for (event, stamp) in std::mem::take(&mut world.events) {
            for message in wire.write(&event, &stamp, Some(1)) {
                assert!(message.starts_with("{\"type\":"));
                for (id, key) in latest.iter_mut().zip(["\"item_id\":\"", "\"call_id\":\""]) {
                    let head = message.get(..400).unwrap_or(&message);
                    if let Some((found, _)) = head.split_once(key).and_then(|(_, rest)| rest.split_once('"')) {
                        *id = found.into();
                    }
                }
            }
            if matches!(event, Event::Closed { .. }) {
                return;
            }
        }
    }
}

fn commands(text: &str, dialect: Dialect) -> Vec<Command> {
    let requests = match Message::parse(text, dialect, DEPTH) {
        Err(error) => [Some(Request { event_id: None, command: Command::Refuse(error) }), None],
        Ok(message) if dialect == Dialect::VideoChat => [message.chat_request(), None],
        Ok(message) => match message.read(dialect) {
            Reading::Request(request) => [Some(request), message.dialect().and(message.opening_words())],
            Reading::Resume(_) => [None, None],
        },
    };
    requests.into_iter().flatten().map(|request| request.command).collect()
}

/// A byte of settings, and then packets: a byte of flags, three of sample rate, two of length, and the audio.
pub fn audio(bytes: &[u8]) {
    let Some((&choices, mut rest)) = bytes.split_first() else { return };
    let is = |bit: u8| choices >> bit & 1 == 1;
    let settings = Settings {
        mode: if is(0) { Mode::Native } else { Mode::Turns },
        unit_ms: if is(1) { 1000 } else { 80 },
        turn_detection: is(2).then(TurnDetection::default),
        conduct: Conduct { decisions: true, ..Conduct::default() },
        ..Settings::default()
    };
    let config = config::Session { strict_packets: is(3), ..Default::default() };
    let (capabilities, mut now) = (Capabilities { max_pictures: 1, ..Default::default() }, Instant::now());
    let (mut intake, mut heard) = (Intake::new(settings, config.into(), capabilities.into(), now), 0);
    while let Some((&[flags, r0, r1, r2, l0, l1], after)) = rest.split_first_chunk() {
        let body;
        (body, rest) = after.split_at(after.len().min(u16::from_le_bytes([l0, l1]).into()));
        let packet = Append {
            audio: body.into(),
            codec: [Codec::Pcm16, Codec::F32, Codec::Ulaw, Codec::Alaw].get(usize::from(flags & 7)).copied(),
            rate: Some(u32::from_le_bytes([r0, r1, r2, 0])).filter(|rate| *rate > 0),
            hints: Hints { transcript: (flags & 8 != 0).then(|| "word".into()), ..Hints::default() },
            frames: Picture::open(body.into()).into_iter().collect(),
        };
        let then = [None, Some(Command::Commit(Commit::default())), Some(Command::ClearInput), Some(Command::BargeIn)];
        for command in [Some(Command::Append(packet)), then[usize::from(flags >> 4 & 3)].clone()].into_iter().flatten()
        {
            intake.push(Request { event_id: None, command }, now);
        }
        now += Duration::from_secs(u64::from(flags >> 6 & 1) * 3);
        while let Some(input) = intake.next(now) {
            if let Input::Units(units) = input {
                // A busy session takes an offer a unit at a time.
                let taken = if flags & 128 == 0 { &units[..] } else { &units[..1] };
                for unit in taken {
                    assert!(heard <= unit.span.start && unit.span.start < unit.span.end);
                    assert!(unit.samples.iter().all(|sample| sample.abs() < 4.0));
                    assert!(unit.frames.iter().all(|frame| (0.0..=1.0).contains(&frame.score)));
                    heard = unit.span.end;
                }
                intake.receive(Receipt::Taken(taken.len()));
            }
            intake.receive(Receipt::Ready);
        }
        assert_eq!(intake.waiting(), (0, 0));
    }
}
