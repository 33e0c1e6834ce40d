//! Which functions the caller's last turn asks for, or carries on asking for.
//!
//! Each is scored by how like its declaration the caller's words are, and by how many of the values in them it has a
//! use for. Turns since the last call count too, the older the less.

use std::ops::Range;

use super::context::{Context, Scope};
use super::filling::Filling;
use super::intent::{Intent, Matcher};
use super::questions::{asked_field, lead};
use crate::functions::field::Kind;
use crate::functions::profile::Profile;
use crate::functions::reading::small;
use crate::functions::reading::words::has_phrase;
use crate::functions::record::Speaker;
use crate::functions::{MAX_CALLS, manner};

// These weights were fitted on typed dialogues in twenty domains.
const VALUES: f32 = 1.0;
const COMPLETE_READ: f32 = 0.5;
/// For a question that has all that a look-up needs.
const ASKED: f32 = 0.4;
const COMPLETE_ACT: f32 = 0.65;
/// For a drastic act whose verb the caller has not used.
const UNNAMED: f32 = 0.8;
const MISSING: f32 = 0.1;
/// For the function that the assistant has been asking about, or has just called.
const CONTINUES: f32 = 1.0;
/// What is left of a turn's weight after each later one.
const DECAY: f32 = 0.8;
/// What is left of the weight of a turn that got a call to another function.
const SERVED: f32 = 0.6;
/// The score of a request.
const ENOUGH: f32 = 2.0;
/// The weight of values that suggest a function is meant, as a date does, and that show it, as an identifier does.
const TELLING: f32 = 0.7;
const CONCLUSIVE: f32 = 0.8;
/// The least intent of an act that was never spoken of.
const LEAST_FOR_ACT: f32 = 0.6;
/// With a score below this, an act is read back first.
const SURE: f32 = 2.4;
/// The intent of a turn that asks for something by its words alone.
const CLEAR: f32 = 1.5;
/// By how much each part of a turn must prefer its own function, for there to be two requests.
const APART: f32 = 0.8;
/// The least intent of each such part.
const LEAST_APART: f32 = 1.2;
/// Turns before these are not weighed.
const MAX_TURNS: usize = 24;
/// With more functions than this, each is matched by its description alone, and only this many are scored.
const MANY: usize = 16;
const MAX_CUTS: usize = 4;

#[derive(Clone, Debug)]
pub struct Request {
    pub tool: usize,
    pub scope: Scope,
    /// The caller has held it back, or has given its values and never quite asked for it.
    pub needs_yes: bool,
}

struct Ranked {
    request: Request,
    score: f32,
    /// In the last turn.
    intent: Intent,
    /// The last turn has to do with it.
    is_touched: bool,
    is_wanted: bool,
    /// The last turn gave it values, and it lacks none.
    is_ready: bool,
    /// It has just been asked for, and lacks a value that another function might offer.
    lacks_offer: bool,
}

/// What the caller's recent turns add up to for a function.
#[derive(Default)]
struct Support {
    /// In the last of them.
    intent: Intent,
    strength: f32,
    values: f32,
    is_held: bool,
    /// Its verb has been used.
    is_named: bool,
}

/// How the last turn joins on to what the assistant has just done about a function.
struct Link {
    gives: bool,
    is_yes: bool,
    was_called: bool,
    continues: bool,
}

impl Link {
    /// `is_pending` if the assistant has been asking about it.
    fn new(cx: Context, profile: &Profile, scope: &Scope, filling: &Filling, is_pending: bool) -> Self {
        let (words, earlier) = (&cx.words()[scope.focus.clone()], &cx.record.turns[..cx.turn]);
        let before = earlier.iter().rposition(|own| own.speaker == Speaker::Caller).unwrap_or(0);
        let was_called = cx.calls(before..cx.turn).any(|call| call.name == profile.tool.name);
        let gives = filling.weight_of(cx.turn) > 0.0;
        // The call may have been made at a pause, before the caller had finished.
        let is_untold = earlier.last().is_some_and(|last| last.call.is_some());
        let was_early = profile.only_reads && is_untold && !manner::is_put(words);
        let follows_up = was_called && gives && (was_early || manner::follows_up(words));
        let is_yes = manner::is_yes(words) && scope.start < cx.turn && !was_called;
        let asked = cx.record.question_before(cx.turn).and_then(|question| asked_field(question, profile));
        let is_answer = asked.is_some() && manner::is_reply(words);
        // A correction that was not understood must not be passed over in silence.
        let has_number = (0..words.len()).any(|at| small(words, at).is_some() && !words[at].is("one"));
        let is_reply = gives || is_yes || is_answer || (has_number && manner::corrects(words));
        Self { gives, is_yes, was_called, continues: follows_up || (is_pending && is_reply) }
    }
}

pub struct Ranker<'a> {
    cx: Context<'a>,
    profiles: &'a [Profile<'a>],
    /// The callable ones, or of many the likeliest.
    tools: Vec<usize>,
    matchers: Vec<Matcher<'a>>,
    /// The function that the assistant's questions are about, and the turn of the first.
    pending: Option<(usize, usize)>,
}

impl<'a> Ranker<'a> {
    pub fn new(cx: Context<'a>, profiles: &'a [Profile<'a>], callable: &[usize]) -> Self {
        let leads = Vec::from_iter(profiles.iter().map(|profile| format!("{},", lead(profile))));
        let asked = (cx.turn.saturating_sub(MAX_TURNS)..cx.turn).rev().find_map(|turn| {
            let is_asked = |lead: &String| cx.text(turn).source.trim_start().starts_with(lead);
            Some((
                leads.iter().position(is_asked).filter(|_| cx.record.turns[turn].speaker == Speaker::Assistant)?,
                turn,
            ))
        });
        let is_open =
            |&(tool, turn): &(usize, usize)| cx.calls(turn..cx.turn).all(|call| call.name != profiles[tool].tool.name);
        let matchers = Vec::from_iter(profiles.iter().map(|profile| Matcher::new(cx, profile, profiles.len() > MANY)));
        let (pending, mut tools) = (asked.filter(is_open), callable.to_vec());
        if tools.len() > MANY {
            let last = cx.calls(0..cx.record.turns.len()).next_back();
            let is_current = |tool: usize| {
                pending.is_some_and(|(own, _)| own == tool)
                    || last.is_some_and(|call| call.name == profiles[tool].tool.name)
            };
            let strength = |tool: usize| matchers[tool].intent(cx.turn, 0..cx.words().len()).strength;
            tools.sort_by_cached_key(|&tool| (!is_current(tool), (-1000.0 * strength(tool)) as i32));
            tools.truncate(MANY);
        }
        Self { cx, profiles, tools, matchers, pending }
    }

    /// Those that have not been called since the last turn.
    pub fn due(&self) -> Vec<Request> {
        let words = self.cx.words();
        let is_called = |tool: usize| self.cx.new_calls().any(|call| call.name == self.profiles[tool].tool.name);
        let whole = manner::retraction(words).unwrap_or(0)..words.len();
        let mut ranked = self.ranked(whole.clone());
        // A question in the middle of a booking is for a look-up that can answer it, whatever came before.
        if manner::asks_to_know(&words[whole.clone()])
            && ranked.iter().any(|own| own.is_wanted && own.is_ready && self.reads(own))
        {
            ranked.retain(|own| self.reads(own) || own.intent.strength >= CLEAR);
        }
        let mut due = self.in_two_parts(&whole).unwrap_or_else(|| {
            // Words that are about one function do not ask for the next best.
            let mut touched = ranked.into_iter().filter(|own| own.is_touched);
            let first = touched.next().filter(|own| own.is_wanted);
            let then = first.as_ref().and_then(|first| {
                if !self.reads(first) {
                    // A look-up may find the identifier or the time that an act lacks.
                    return touched.find(|own| first.lacks_offer && self.reads(own) && own.is_ready);
                }
                // And an act may have been waiting for what one has now found.
                let is_waiting = |own: &Ranked| own.is_wanted && own.intent.has_verb && own.intent.strength >= CLEAR;
                touched.find(|own| is_called(first.request.tool) && !self.reads(own) && is_waiting(own))
            });
            first.into_iter().chain(then).collect()
        });
        due.retain(|own| !is_called(own.request.tool) && (self.reads(own) || !manner::holds_back(words)));
        due.into_iter().flat_map(|own| self.repeated(own.request, 0)).take(MAX_CALLS).collect()
    }

    /// For a reply that has to call something.
    pub fn likeliest(&self) -> Option<Request> {
        self.ranked(0..self.cx.words().len()).into_iter().next().map(|own| own.request)
    }

    fn reads(&self, ranked: &Ranked) -> bool {
        self.profiles[ranked.request.tool].only_reads
    }

    /// The best first.
    fn ranked(&self, focus: Range<usize>) -> Vec<Ranked> {
        let mut all = Vec::from_iter(self.tools.iter().map(|tool| self.rank(*tool, focus.clone())));
        all.sort_by(|a, b| b.score.total_cmp(&a.score));
        all
    }

    /// The first of the caller's turns up to `turn` that no call has come after.
    fn since_call(&self, turn: usize) -> usize {
        let after = self.cx.record.turns[..turn].iter().rposition(|own| own.call.is_some()).map_or(0, |call| call + 1);
        after.max(self.cx.turn.saturating_sub(MAX_TURNS)).min(turn)
    }

    /// The first turn after the last act, or the last call of this function.
    fn since_act(&self, tool: usize) -> usize {
        let is_over = |name: &str| {
            self.profiles
                .iter()
                .enumerate()
                .any(|(place, own)| own.tool.name == name && (place == tool || !own.only_reads))
        };
        let turns = &self.cx.record.turns[..self.cx.turn];
        let last = turns.iter().rposition(|own| own.call.as_ref().is_some_and(|call| is_over(&call.name)));
        last.map_or(0, |call| call + 1).max(self.cx.turn.saturating_sub(MAX_TURNS))
    }

    fn rank(&self, tool: usize, focus: Range<usize>) -> Ranked {
        let (cx, profile, words) = (self.cx, &self.profiles[tool], &self.cx.words()[focus.clone()]);
        let asked = self.pending.filter(|(own, _)| *own == tool).map(|(_, turn)| turn);
        let scope = Scope { start: self.since_call(asked.map_or(cx.turn, |turn| turn.saturating_sub(1))), focus };
        let filling = Filling::new(cx, profile, &scope);
        let Support { intent, strength, values, is_held, is_named } = self.support(tool, &scope, &filling);
        let link = Link::new(cx, profile, &scope, &filling, asked.is_some());
        let (asks, missing) = (manner::asks_to_know(words), filling.missing(profile).count());

        let score = strength + VALUES * values - UNNAMED * f32::from(profile.is_drastic() && !is_named)
            + CONTINUES * f32::from(link.continues && (link.gives || link.is_yes) && (profile.only_reads || !asks))
            + match missing {
                0 if profile.only_reads => COMPLETE_READ + ASKED * f32::from(asks && link.gives),
                0 => COMPLETE_ACT,
                _ => -MISSING * missing.min(3) as f32,
            };
        // "Make it eight" after a booking must not quietly make a second.
        let is_amendment = link.was_called && manner::corrects(words) && profile.adds();
        // "I ran for twenty minutes" asks for no timer.
        let is_remark = !link.continues
            && values < CONCLUSIVE
            && manner::is_about_self(words)
            && profile.weigh(words).strength < 1.0;
        let is_clear = intent.strength >= CLEAR;
        // "Yes, book it" just after the booking asks for no second one.
        let is_asked_for = is_clear && (profile.only_reads || !link.was_called);
        let is_touched = link.continues || link.gives || link.is_yes || intent.is_refused || is_asked_for;
        let is_new = || {
            (score >= ENOUGH || (intent.has_verb && is_clear))
                && (profile.only_reads || strength + (values - 1.5).max(0.0) >= LEAST_FOR_ACT)
                && (is_clear || !manner::is_thanks(words))
                && (values >= TELLING || !self.matchers[tool].is_other_talk(scope.focus.clone()))
                && ((missing == 0 && values >= CONCLUSIVE)
                    || !self.matchers[tool].is_answered_already(missing == 0 && values >= TELLING))
        };
        let goes_on = (link.continues && link.gives) || (is_clear && (intent.has_verb || manner::is_put(words)));
        let is_wanted = is_touched
            && !intent.is_refused
            && (profile.only_reads || !has_phrase(words, "what if, what happens"))
            && (goes_on || !manner::gives_up(cx.words()))
            && (link.continues || is_new());
        Ranked {
            request: Request { tool, scope, needs_yes: is_held || is_amendment || is_remark || score < SURE },
            score,
            intent,
            is_touched,
            is_wanted,
            lacks_offer: !link.continues
                && filling.missing(profile).any(|field| matches!(field.kind, Kind::Code | Kind::Time)),
            is_ready: link.gives && missing == 0,
        }
    }

    /// A look-up on the way does not end a request, so this reaches back beyond the scope.
    fn support(&self, tool: usize, scope: &Scope, filling: &Filling) -> Support {
        let (cx, mut support) = (self.cx, Support::default());
        for (turn, part) in cx.said(&Scope { start: self.since_act(tool).min(scope.start), ..scope.clone() }) {
            let is_held = turn >= scope.start
                && (manner::holds_back(&cx.text(turn).words)
                    || manner::ends_request(&cx.text(turn).words)
                    || support.intent.is_refused);
            let share = if turn < cx.turn && cx.record.turns[turn + 1].call.is_some() { SERVED } else { 1.0 };
            let intent = self.matchers[tool].intent(turn, part);
            support = Support {
                intent,
                strength: (share * intent.strength).max(DECAY * support.strength),
                values: share * filling.weight_of(turn) + DECAY * support.values,
                is_held: is_held || (support.is_held && !intent.has_verb),
                is_named: support.is_named || intent.has_verb,
            };
        }
        support
    }

    /// If the turn asks for one thing, and then for another.
    fn in_two_parts(&self, whole: &Range<usize>) -> Option<Vec<Ranked>> {
        let words = self.cx.words();
        let is_cut = |at: &usize| *at > whole.start && words[*at].is("and also then plus");
        let cuts = manner::clauses(words).into_iter().map(|clause| clause.start).filter(is_cut).take(MAX_CUTS);
        let pairs = cuts.filter_map(|cut| {
            let [mut first, mut second] = [whole.start..cut, cut..whole.end].map(|focus| self.ranked(focus));
            let prefers = |own: &[Ranked], other: &[Ranked]| {
                let rival =
                    own.iter().find(|rival| Some(rival.request.tool) == other.first().map(|best| best.request.tool));
                own.first().zip(rival).is_some_and(|(best, rival)| {
                    best.is_wanted && best.intent.strength >= LEAST_APART && best.score - rival.score >= APART
                })
            };
            (prefers(&first, &second) && prefers(&second, &first)).then(|| vec![first.remove(0), second.remove(0)])
        });
        pairs.max_by(|a, b| (a[0].score + a[1].score).total_cmp(&(b[0].score + b[1].score)))
    }

    /// Once for each of several values, as in "Paris and Rome".
    fn repeated(&self, request: Request, depth: usize) -> Vec<Request> {
        let Range { start, end } = request.scope.focus;
        let cut = Filling::new(self.cx, &self.profiles[request.tool], &request.scope).cut.filter(|_| depth < MAX_CUTS);
        let Some(cut) = cut else { return vec![request] };
        let part = |focus| Request { scope: Scope { focus, ..request.scope }, ..request };
        [start..cut, cut..end].into_iter().flat_map(|focus| self.repeated(part(focus), depth + 1)).collect()
    }
}
