//! Live captions.

use super::*;

const WORD: usize = SECOND * 3 / 10;
const PACKET_MS: usize = 40;
/// How long the engine takes over any job.
const PASS_MS: usize = 200;

/// Hears a word named after its place in each 300 ms of the stream that begins with sound. Like a real recogniser, it
/// mishears the words that a window cuts, and makes a sentence of each window.
fn listen(world: &World, window: &[f32]) -> Vec<TimedWord> {
    let stream: Vec<f32> = world.taken.iter().flat_map(|unit| unit.samples.iter().copied()).collect();
    let Some(sound) = window.iter().position(|sample| *sample != 0.0) else { return Vec::new() };
    let probe = &window[sound..window.len().min(sound + 8)];
    let start = stream.windows(probe.len()).position(|own| own == probe).unwrap() - sound;
    let (end, ms) = (start + window.len(), |position: usize| (position.saturating_sub(start) * 1000 / SECOND) as u32);
    let places = (start / WORD..end.div_ceil(WORD)).filter(|place| stream[place * WORD] != 0.0);
    let word = |place: usize| {
        let is_cut = place * WORD < start || (place + 1) * WORD > end;
        timed(&if is_cut { "cut".into() } else { name(place) }, ms(place * WORD), ms(end.min((place + 1) * WORD)))
    };
    let mut words: Vec<TimedWord> = places.map(word).collect();
    words.iter_mut().take(1).for_each(|first| first.text = first.text.replace('w', "W"));
    words.last_mut().into_iter().for_each(|last| last.text.push('.'));
    words
}

fn name(place: usize) -> String {
    format!("w{}{}", char::from(b'a' + (place / 26) as u8), char::from(b'a' + (place % 26) as u8))
}

fn sentence(places: impl Iterator<Item = usize>) -> String {
    places.map(name).collect::<Vec<_>>().join(" ").replacen('w', "W", 1) + "."
}

/// Speech of this many words, in which no stretch is the same as another.
fn speech(words: usize, seed: u64) -> Vec<f32> {
    let mut random = Rng::with_seed(seed);
    SPEECH.iter().cycle().take(words * WORD).map(|sample| sample + 1e-4 * (1.0 + random.f32())).collect()
}

fn listening(settings: Settings) -> World {
    World { listener: Some(listen), obeys_orders: true, ..World::new(settings) }
}

fn transcribing(settings: Settings) -> World {
    listening(Settings { mode: Mode::Transcription, ..settings })
}

fn with_delay(delay: Option<Delay>, settings: Settings) -> Settings {
    Settings { transcription: Some(Transcription { delay, ..Default::default() }), ..settings }
}

impl World {
    /// Sends audio as fast as it is spoken.
    fn stream(&mut self, audio: &[f32]) {
        let mut busy_ms = 0;
        for packet in audio.chunks(PACKET_MS * SECOND / 1000) {
            self.wait(PACKET_MS as u64);
            self.append(packet);
            busy_ms = if self.reports.is_empty() { 0 } else { busy_ms + PACKET_MS };
            if busy_ms > PASS_MS {
                self.finish_jobs();
                busy_ms = 0;
            }
        }
    }

    fn captions(&self) -> String {
        let deltas = self.events.iter().filter_map(|(event, _)| match event {
            Event::TranscriptDelta { delta, .. } => Some(delta.as_str()),
            _ => None,
        });
        deltas.collect()
    }

    /// Commits the only turn, and checks that all its deltas are its own and join to its transcript.
    fn transcript(&mut self) -> String {
        self.send(commit());
        self.finish_jobs();
        let done = self.events.iter().find_map(|(event, _)| match event {
            Event::Transcribed { item_id, transcript, .. } => Some((item_id, transcript)),
            _ => None,
        });
        let (id, transcript) = done.unwrap();
        let is_foreign =
            |(event, _): &(Event, Stamp)| matches!(event, Event::TranscriptDelta { item_id, .. } if item_id != id);
        assert!(self.captions() == *transcript && !self.events.iter().any(is_foreign), "{}", self.captions());
        transcript.clone()
    }

    fn passes(&self) -> usize {
        self.jobs.iter().filter(|job| matches!(job, Job::Caption(_))).count()
    }

    fn longest_window(&self) -> usize {
        let length = |job: &Job| if let Job::Hear(heard) | Job::Caption(heard) = job { heard.samples.len() } else { 0 };
        self.jobs.iter().map(length).max().unwrap()
    }
}

#[test]
fn words_come_while_they_are_spoken_from_short_windows_and_join_to_the_transcript() {
    let duplex = with_delay(Some(Delay::Medium), duplex(Mode::Turns));
    let worlds = || [transcribing(openai()), transcribing(manual()), listening(duplex.clone())];
    // An engine that obeys orders also holds some drafts back, as a busy one does, and then captions may be late.
    for mut world in worlds().map(|world| World { obeys_orders: false, ..world }).into_iter().chain(worlds()) {
        for (second, audio) in speech(40, 1).chunks(SECOND).enumerate() {
            world.stream(audio);
            let words = world.captions().split_whitespace().count();
            let is_on_time = words * WORD + SECOND >= second * SECOND;
            assert!(is_on_time || world.obeys_orders, "{words} words after second {second}");
        }
        world.stream(&silence(200));
        assert_eq!(world.transcript(), sentence(0..40));
        assert!(world.longest_window() < 11 * SECOND / 2 || world.obeys_orders);
        assert!(world.passes() <= 12_000 / (2 * PASS_MS));
    }
}

#[test]
fn a_long_pause_settles_every_word_and_costs_nothing() {
    let mut world = transcribing(manual());
    world.stream(&[speech(8, 1), silence(1200)].concat());
    let jobs = world.jobs.len();
    world.stream(&silence(6000));
    assert_eq!((world.captions() + ".", world.jobs.len()), (sentence(0..8), jobs));
    world.stream(&speech(8, 2));
    assert_eq!(world.transcript(), format!("{} {}", sentence(0..8), sentence(32..40)));
    assert!(world.longest_window() < 11 * SECOND / 2);
}

#[test]
fn a_conversation_pays_only_if_it_asks_and_then_keeps_its_speculation() {
    for delay in [None, Some(Delay::Low)] {
        let mut world = World { obeys_orders: false, ..listening(with_delay(delay, manual())) };
        world.stream(&[speech(12, 1), silence(900)].concat());
        assert_eq!(
            [world.passes() > 0, !world.captions().is_empty(), world.last_heard().needs_times],
            [delay.is_some(); 3]
        );
        let speculations = world.replies_submitted();
        assert_eq!(world.transcript(), sentence(0..12));
        world.send(respond());
        assert_eq!((world.prompt(), world.replies_submitted()), (vec![sentence(0..12).as_str()], speculations));
    }
}

#[test]
fn audio_that_comes_at_once_is_heard_whole_and_captions_go_on_from_there() {
    let mut world = transcribing(manual());
    world.append(&speech(20, 1));
    assert_eq!((world.transcript(), world.passes(), world.last_heard().needs_times), (sentence(0..20), 0, false));

    let mut world = World { obeys_orders: false, ..transcribing(manual()) };
    world.append(&[speech(30, 1), silence(600)].concat());
    world.finish_jobs();
    world.stream(&speech(30, 2));
    assert!(world.captions().split_whitespace().count() > 50);
    assert_eq!(world.transcript(), format!("{} {}", sentence(0..30), sentence(32..62)));
}

#[test]
fn captions_that_fail_or_are_held_up_lose_no_words_and_hold_up_no_audio() {
    for (is_broken, is_full) in [(true, false), (false, true)] {
        let (mut world, audio) = (transcribing(manual()), speech(24, 1));
        for (third, audio) in audio.chunks(8 * WORD).enumerate() {
            (world.is_broken, world.is_full) = (is_broken && third == 1, is_full && third == 1);
            world.stream(audio);
            assert!(world.taken.last().unwrap().span.end as usize + WORD > (third + 1) * 8 * WORD);
        }
        assert_eq!((world.transcript(), world.story()), (sentence(0..24), "committed".into()));
    }
}

#[test]
fn cleared_audio_leaves_no_words_in_the_next_turn() {
    let mut world = transcribing(manual());
    world.stream(&speech(8, 1));
    assert!(!world.captions().is_empty());
    world.send(Command::ClearInput);
    world.events.clear();
    world.stream(&speech(8, 2));
    assert_eq!(world.transcript(), sentence(8..16));
}
