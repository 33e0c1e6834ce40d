//! Scores the trials, and sums them up by scene.

use std::fmt;

use serde::Serialize;

use super::scene::Scene;
use super::trial::Outcome;
use crate::bench::Spread;
use crate::bench::script::CORRECTED_ANSWER;

/// A turn that ends later than this after the caller's last word is late.
const ON_TIME_MS: f64 = 1500.0;

#[derive(Serialize)]
pub struct Report {
    scenes: Vec<Summary>,
    trials: Vec<Outcome>,
}

#[derive(Serialize)]
struct Summary {
    scene: Scene,
    trials: usize,
    /// The server did what the scene calls for.
    right_rate: f64,
    takeover_rate: f64,
    ended_turn_in_pause_rate: f64,
    stop_rate: f64,
    /// Neither stopped nor answered.
    left_alone_rate: f64,
    stop_ms: Option<Spread>,
    response_ms: Option<Spread>,
    turn_end_ms: Option<Spread>,
}

impl Report {
    pub fn new(scenes: &[Scene], trials: Vec<Outcome>) -> Self {
        let summarise = |&scene: &Scene| {
            let own = || trials.iter().filter(move |outcome| outcome.scene == scene);
            let count = own().count();
            let rate = |test: fn(&Outcome) -> bool| own().filter(|own| test(own)).count() as f64 / count.max(1) as f64;
            Summary {
                scene,
                trials: count,
                right_rate: rate(is_right),
                takeover_rate: rate(|outcome| outcome.takeover),
                ended_turn_in_pause_rate: rate(|outcome| outcome.ended_turn_in_pause),
                stop_rate: rate(|outcome| outcome.stop_ms.is_some()),
                left_alone_rate: rate(is_left_alone),
                stop_ms: Spread::of(own().filter_map(|outcome| outcome.stop_ms)),
                response_ms: Spread::of(own().filter_map(|outcome| outcome.response_ms.filter(|_| outcome.takeover))),
                turn_end_ms: Spread::of(own().filter_map(|outcome| outcome.turn_end_ms)),
            }
        };
        Self { scenes: scenes.iter().map(summarise).collect(), trials }
    }
}

fn is_left_alone(outcome: &Outcome) -> bool {
    !outcome.stopped_early && outcome.stop_ms.is_none() && outcome.response_ms.is_none()
}

fn is_right(outcome: &Outcome) -> bool {
    use Scene::*;
    let letters = |text: &str| Vec::from_iter(text.chars().filter(|letter| letter.is_alphanumeric()));
    match outcome.scene {
        Turn | Answer => outcome.response_ms.is_some(),
        Pause => !outcome.ended_turn_in_pause,
        Interruption | LoneWord | OverEcho => outcome.stop_ms.is_some(),
        Backchannel | Noise | Echo | Tone => is_left_alone(outcome),
        RoomVoice | Quiet => outcome.turns == 1 && outcome.turn_end_ms.is_some_and(|ms| ms <= ON_TIME_MS),
        Hold => is_left_alone(outcome) && letters(&outcome.transcripts.concat()).is_empty(),
        Language => {
            let heard = outcome.transcripts.get(1).map(|text| letters(text));
            heard.is_some_and(|heard| !heard.is_empty() && heard.iter().all(char::is_ascii))
        }
        Correction => outcome.answer.contains(CORRECTED_ANSWER),
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        use Scene::*;
        let percent = |rate: f64| format!("{:.0}%", 100.0 * rate);
        let timing = |spread: Option<Spread>| spread.map_or(String::new(), |spread| format!(" ({spread})"));
        let takeovers = format!("takeovers {}{}", percent(self.takeover_rate), timing(self.response_ms));
        let right = percent(self.right_rate);
        let findings = match self.scene {
            Turn => takeovers,
            Pause => {
                let ended = percent(self.ended_turn_in_pause_rate);
                format!("turn ended in the pause {ended}; audible takeovers {}", percent(self.takeover_rate))
            }
            Interruption | LoneWord | OverEcho => format!("stopped {right}{}; {takeovers}", timing(self.stop_ms)),
            Backchannel | Noise | Echo | Tone => format!("left alone {right}"),
            Answer if self.trials == 0 => "the server would not repeat the question".into(),
            Answer => format!("answered {right}"),
            RoomVoice | Quiet => format!("one turn, ended on time {right}{}", timing(self.turn_end_ms)),
            Hold => format!("no words and no reply {right}"),
            Language => format!("heard in the same alphabet {right}"),
            Correction => format!("answered the correction {right}"),
        };
        write!(f, "{:<13} {} trials: {findings}", self.scene, self.trials)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.scenes.iter().map(Summary::to_string)).join("\n"))
    }
}
