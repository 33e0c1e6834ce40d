//! Random schedules of everything that can happen to a session.

use std::collections::HashMap;

use super::*;
use crate::session::journal::Journal;

/// `ANTIPHON_TEST_SCHEDULES` sets another number.
const SCHEDULES: usize = 10_000;

/// A client that loses its socket now and then, and resumes.
struct Client {
    journal: Journal,
    journaled: usize,
    is_attached: bool,
    /// Each is an index into the world's events.
    received: Vec<usize>,
}

impl Client {
    fn catch_up(&mut self, world: &World) {
        for index in std::mem::replace(&mut self.journaled, world.events.len())..world.events.len() {
            assert!(self.journal.record(index.to_string().into(), world.now));
            self.received.extend(self.is_attached.then_some(index));
        }
    }

    fn resume(&mut self) {
        let replay = self.journal.replay(self.received.len() as u64).unwrap();
        self.received.extend(replay.iter().map(|index| index.parse::<usize>().unwrap()));
        self.is_attached = true;
    }
}

fn settings(random: &mut Rng) -> Settings {
    let semantic = random.bool().then_some(Eagerness::High);
    let detection =
        TurnDetection { semantic, silence_ms: 250, interrupt_response: random.u8(..4) > 0, ..Default::default() };
    let base = [openai(), duplex(Mode::Turns), duplex(Mode::Native)][random.usize(..3)].clone();
    Settings {
        turn_detection: (random.u8(..3) > 0).then_some(detection),
        unit_ms: [80, 80, 1000][random.usize(..3)],
        transcription: random.bool().then(|| Transcription { delay: Some(Delay::Minimal), ..Default::default() }),
        ..base
    }
}

fn command(random: &mut Rng, world: &World) -> Command {
    let mut opened =
        world.events.iter().filter_map(|(event, _)| if let Event::ResponseOpened(r) = event { Some(r) } else { None });
    let ids = opened.nth_back(random.usize(..2)).map(|response| response.ids());
    let (ms, item_id) = (random.u64(..7000), ids.as_ref().map_or("none".into(), |ids| ids.item_id.clone()));
    let response_id = ids.filter(|_| random.bool()).map(|ids| ids.response_id);
    match random.u8(..16) {
        0..4 => Command::Commit(Commit { create_response: random.bool(), ..Commit::default() }),
        4..6 => respond(),
        6 => {
            let modality = random.bool().then_some(Modality::Text);
            Command::CreateResponse(ResponseOptions { out_of_band: true, modality, ..Default::default() }.into())
        }
        7 => Command::CancelResponse { response_id },
        8 => Command::ClearOutput { response_id },
        9 => [Command::BargeIn, Command::CancelInput, Command::ClearInput][random.usize(..3)].clone(),
        10..13 => {
            Command::AckPlayback(PlaybackAck { response_id, played_ms: ms, committed_ms: ms, ..Default::default() })
        }
        13 => Command::TruncateItem { item_id, content_index: 0, audio_end_ms: ms },
        14 => Command::DeleteItem { item_id },
        _ => Command::Update(
            SettingsPatch { turn_detection: Change::Replace(settings(random).turn_detection), ..Default::default() }
                .into(),
        ),
    }
}

/// Plays one schedule, checks it, and gives its events. `cuts` decides only where packets end, and `delays` when
/// messages arrive.
fn play(seed: u64, cuts: &mut Rng, delays: Option<Rng>) -> Vec<(Event, Stamp)> {
    // The session's ids come from this thread's generator.
    fastrand::seed(seed);
    let random = &mut Rng::with_seed(!seed);
    let mut world = World::new(settings(random));
    (world.delays, world.obeys_orders) = (delays, true);
    let config = config::Session { journal_s: u32::MAX.try_into().unwrap(), ..Default::default() };
    let mut client = Client { journal: Journal::new(&config), journaled: 0, is_attached: true, received: Vec::new() };
    let (mut stream, mut clears) = (Vec::new(), Vec::new());
    for step in 0..random.usize(5..30) {
        world.words = ["", "Mm-hmm.", "Wait.", "Tell me more."][random.usize(..4)];
        (world.is_full, world.is_broken) = (random.u8(..10) == 0, random.u8(..30) == 0);
        match random.u8(..20) {
            0..7 => {
                let from = random.usize(..SPEECH.len() / 2);
                let sound = if random.bool() {
                    SPEECH[from..][..random.usize(161..SPEECH.len() / 2)].into()
                } else {
                    silence(random.usize(11..400))
                };
                // The stall timer allows for the last packet's length, so that one is always the same.
                let (mut rest, last) = sound.split_at(sound.len() - 160);
                while let Some(packet) =
                    rest.split_off(..cuts.usize(..4000).min(rest.len())).filter(|p| !p.is_empty() || !rest.is_empty())
                {
                    world.append(packet);
                }
                world.append(last);
                // Half of it comes about as fast as it is spoken.
                if random.bool() {
                    world.wait(250);
                }
                stream.extend(sound);
            }
            7..12 => {
                let command = command(random, &world);
                if matches!(command, Command::BargeIn | Command::CancelInput | Command::ClearInput) {
                    clears.push(stream.len() as u64);
                }
                world.request(Request { event_id: Some(step.to_string()), command });
            }
            12..17 => world.deliver(random.usize(1..8)),
            17..19 => world.wait(random.u64(..3000)),
            _ if client.is_attached => client.is_attached = false,
            _ => client.resume(),
        }
        client.catch_up(&world);
        if client.is_attached && random.bool() {
            client.journal.acknowledge(client.received.len() as u64).unwrap();
        }
    }
    (world.is_full, world.is_broken, world.delays) = (false, false, None);
    world.send(commit());
    for _ in 0..3 {
        world.finish_jobs();
        world.wait(100);
    }
    client.catch_up(&world);
    client.resume();
    assert!(client.received.into_iter().eq(0..world.events.len()), "an event was lost or repeated");
    check_samples(&world, &stream, &clears);
    check_responses(&world);
    check_order(&world);
    check_transcripts(&world);
    let events = std::mem::take(&mut world.events);
    // Long enough for a speculation to expire.
    world.wait(6000);
    let is_reply = |progress: &Progress| matches!(progress.report, Report::Finished(_));
    assert!(!world.held.iter().any(is_reply), "a speculative reply was neither hastened nor cancelled");
    events
}

/// Commands took effect in the order that they were sent, going by those that failed.
fn check_order(world: &World) {
    let failed = world.events.iter().filter_map(|(event, _)| match event {
        Event::Error(Error { event_id: Some(step), .. }) => step.parse::<usize>().ok(),
        _ => None,
    });
    assert!(failed.is_sorted(), "a command overtook another");
}

/// Transcripts ended in the order of their items, and each is its deltas joined.
fn check_transcripts(world: &World) {
    let (mut awaited, mut deltas) = (VecDeque::new(), HashMap::<_, String>::new());
    let has_deltas = world.dialogue.settings().transcription.is_some();
    for (event, _) in &world.events {
        if let Event::Transcribed { item_id, transcript, .. } = event {
            assert_eq!(deltas.remove(item_id).unwrap_or_default(), if has_deltas { transcript } else { "" });
        }
        match event {
            Event::TranscriptDelta { item_id, delta, .. } => deltas.entry(item_id).or_default().push_str(delta),
            Event::Committed(Committed { item, .. }) => awaited.push_back(&item.id),
            Event::Transcribed { item_id, .. } | Event::TranscriptionFailed { item_id, .. } => {
                let place = awaited.iter().position(|id| *id == item_id).expect("a transcript overtook another");
                awaited.drain(..=place);
            }
            _ => {}
        }
    }
}

/// The session got every sample once and in order, except for what a clear dropped.
fn check_samples(world: &World, stream: &[f32], clears: &[u64]) {
    let mut end = 0;
    for Unit { span, samples, .. } in &world.taken {
        assert!(span.start == end || (span.start > end && clears.contains(&span.start)), "{span:?} follows {end}");
        let (sent, (got, padding)) =
            (&stream[span.start as usize..span.end as usize], samples.split_at((span.end - span.start) as usize));
        assert!(got == sent && padding.iter().all(|sample| *sample == 0.0), "{span:?} was changed");
        end = span.end;
    }
    assert!(
        end == stream.len() as u64 || clears.last() == Some(&(stream.len() as u64)),
        "the audio after {end} was lost"
    );
}

fn check_responses(world: &World) {
    // Whether each response is open, and whether it has been cut.
    let mut responses: HashMap<&str, (bool, bool)> = HashMap::new();
    let (mut epoch, mut speaking, mut awaits_decision) = (0, None, false);
    let is_native = world.dialogue.settings().mode == Mode::Native;
    for (event, stamp) in &world.events {
        match event {
            Event::ResponseOpened(response) => assert!(responses.insert(&response.id, (true, false)).is_none()),
            Event::Text { response, .. } => assert_eq!(responses[&*response.response_id], (true, false), "stale text"),
            Event::Audio(AudioDelta { response, .. }) => {
                assert_eq!(responses[&*response.response_id], (true, false), "stale audio");
                let before = speaking.replace(&*response.response_id).filter(|id| **id != response.response_id);
                assert!(before.is_none_or(|id| !responses[id].0), "two replies spoke at once");
            }
            Event::ResponseDone(response) => {
                let was_open = std::mem::take(&mut responses.get_mut(&*response.id).unwrap().0);
                assert!(was_open, "a response ended twice");
                awaits_decision &= matches!(response.status, ResponseStatus::Cancelled(_));
            }
            Event::ReplyCut { response, heard, .. } => {
                let was_cut = std::mem::replace(&mut responses.get_mut(&*response.response_id).unwrap().1, true);
                assert!(!was_cut && REPLY.starts_with(heard));
            }
            Event::Committed(_) => awaits_decision = true,
            Event::Listen(_) => awaits_decision = false,
            Event::InputSettled { .. } => {
                assert!(!is_native || !awaits_decision, "a commit was settled with no decision");
                assert!(responses.values().all(|(is_open, _)| !is_open), "a commit was settled in mid-response");
            }
            _ => {}
        }
        assert!(std::mem::replace(&mut epoch, stamp.epoch) <= stamp.epoch);
    }
    assert!(responses.values().all(|(is_open, _)| !is_open), "a response never ended");
    assert!(
        !is_native || matches!(world.events.last(), Some((Event::InputSettled { .. }, _))),
        "the last commit hangs"
    );
}

/// Plays a schedule in three ways, and says whether it cut a reply, failed a transcription and gave a live caption.
fn check_schedule(seed: u64) -> [bool; 3] {
    let cuts = |number: u64| Rng::with_seed(seed * 4 + number);
    let plays = std::panic::catch_unwind(|| {
        play(seed, &mut cuts(0), Some(cuts(3)));
        [1, 2].map(|number| play(seed, &mut cuts(number), None))
    });
    let [first, second] = plays.unwrap_or_else(|_| panic!("schedule {seed} failed"));
    let difference = first.iter().zip(&second).find(|(first, second)| first != second);
    assert!(first == second, "schedule {seed} depends on its packets: {difference:?}");
    [
        first.iter().any(|(event, _)| matches!(event, Event::ReplyCut { .. })),
        first.iter().any(|(event, _)| matches!(event, Event::TranscriptionFailed { .. })),
        first.windows(2).any(|pair| {
            matches!(pair[0].0, Event::TranscriptDelta { .. }) && !matches!(pair[1].0, Event::Transcribed { .. })
        }),
    ]
}

#[test]
fn no_schedule_gives_stale_output_loses_a_sample_or_depends_on_packet_sizes() {
    let count = std::env::var("ANTIPHON_TEST_SCHEDULES").map_or(SCHEDULES, |count| count.parse().unwrap());
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let outcomes: Vec<[bool; 3]> = std::thread::scope(|scope| {
        let share =
            |first| move || Vec::from_iter((first..count).step_by(threads).map(|seed| check_schedule(seed as u64)));
        let shares = Vec::from_iter((0..threads).map(|first| scope.spawn(share(first))));
        shares.into_iter().flat_map(|share| share.join().unwrap()).collect()
    });
    let [cut, failed, captioned] = [0, 1, 2].map(|kind| outcomes.iter().filter(|outcome| outcome[kind]).count());
    assert!(cut > count / 20 && failed > count / 200, "the schedules are too tame: {cut} cuts, {failed} failures");
    assert!(captioned > count / 100, "the schedules are too tame: {captioned} have captions");
}
