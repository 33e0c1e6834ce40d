//! Who gets in. Listening is cheap and has a fixed limit. Talking is not, and its limit is measured.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::capacity::Capacity;
use super::fading::Fading;
use crate::config;
use crate::models::batch::SessionId;

/// A session counts as talking for this long after its last turn or sound.
const LINGER: Duration = Duration::from_secs(15);
/// For this long after that, its conversation may go on whatever the limit.
const WELCOME: Duration = Duration::from_secs(120);
/// Callers who start together go on asking together, and wait for each other. So while more are arriving than could be
/// served, they are let in a few at a time: this part of the limit, in this part of a usual turn.
const RUSH_PARTS: u32 = 5;
const RUSH_MEMORY: f64 = 10.0;
/// However low a measured limit is, this many HTTP requests may be under way.
const LEAST_REQUESTS: usize = 16;

/// The holder of one API key. With no keys, every client is the same one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tenant(pub usize);

#[derive(Clone, Copy, Default)]
pub struct Applicant {
    pub tenant: Tenant,
    /// It has come for one HTTP request, and so counts as talking throughout.
    pub talks_at_once: bool,
}

/// The server has no room for another caller. It is worth trying again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Full {
    #[error("the server is at its limit of {0} sessions; try again later")]
    Sessions(usize),
    #[error("this API key is at its limit of {0} sessions; try again later")]
    Tenant(usize),
    #[error("the server is at its limit of {0} callers talking at once; try again later")]
    Talking(usize),
    #[error("too many callers are starting at once; try again later")]
    Rush,
    #[error("the server is shutting down; try again later")]
    Closed,
}

impl Full {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sessions(_) => "max_sessions",
            Self::Tenant(_) => "max_sessions_per_key",
            Self::Talking(_) => "max_talking",
            Self::Rush => "rush",
            Self::Closed => "shutting_down",
        }
    }
}

pub struct Admission {
    config: config::Server,
    pub is_closed: bool,
    pub capacity: Capacity,
    sessions: HashMap<SessionId, Session>,
    next_session: u64,
    /// Those who have lately come for a conversation, let in or not.
    arrivals: Fading,
}

struct Session {
    applicant: Applicant,
    first_turn: Option<Instant>,
    talks_until: Option<Instant>,
    last_heard: Option<Instant>,
}

impl Admission {
    pub fn new(config: config::Server, capacity: Capacity) -> Self {
        let arrivals = Fading::over(RUSH_MEMORY);
        Self { config, is_closed: false, capacity, sessions: HashMap::new(), next_session: 0, arrivals }
    }

    pub fn admit(&mut self, applicant: Applicant, now: Instant) -> Result<SessionId, Full> {
        let config::Server { max_sessions, max_sessions_per_key: share, .. } = self.config;
        let of_tenant = self.sessions.values().filter(|session| session.applicant.tenant == applicant.tenant);
        if self.is_closed {
            return Err(Full::Closed);
        } else if self.sessions.len() >= max_sessions {
            return Err(Full::Sessions(max_sessions));
        } else if share > 0 && of_tenant.count() >= share {
            return Err(Full::Tenant(share));
        }
        let room = self.check_room(applicant.talks_at_once, now);
        self.arrivals.add(f64::from(!applicant.talks_at_once), now);
        room?;
        self.next_session += 1;
        let id = SessionId(self.next_session);
        self.sessions.insert(id, Session { applicant, first_turn: None, talks_until: None, last_heard: None });
        Ok(id)
    }

    pub fn leave(&mut self, id: SessionId) {
        self.sessions.remove(&id);
        self.capacity.leave(id);
    }

    /// A conversation that is under way is never turned away.
    pub fn begin_turn(&mut self, id: SessionId, now: Instant) -> Result<(), Full> {
        let talked_until = self.sessions.get(&id).and_then(|session| session.talks_until);
        if !self.is_request(id) && talked_until.is_none_or(|until| until + WELCOME < now) {
            self.check_room(false, now)?;
            self.sessions.entry(id).and_modify(|session| session.first_turn = Some(now));
        }
        self.talks_until(id, now);
        Ok(())
    }

    pub fn talks_until(&mut self, id: SessionId, end: Instant) {
        self.sessions.entry(id).and_modify(|session| session.talks_until = Some(end + LINGER).max(session.talks_until));
    }

    /// Counts an utterance as conversation. A draft holds the words of the drafts before it, so it counts for no more
    /// than the time since the last.
    pub fn heard(&mut self, id: SessionId, length: Duration, is_draft: bool, now: Instant) {
        let last = self.sessions.get_mut(&id).and_then(|session| session.last_heard.replace(now)).filter(|_| is_draft);
        self.capacity.add_conversation(id, last.map_or(length, |last| length.min(now - last)), now);
    }

    pub fn is_request(&self, id: SessionId) -> bool {
        self.sessions.get(&id).is_some_and(|session| session.applicant.talks_at_once)
    }

    /// Whether it has lately had a turn of live speech.
    pub fn is_caller(&self, id: SessionId, now: Instant) -> bool {
        self.sessions.get(&id).and_then(|session| session.last_heard).is_some_and(|heard| now < heard + WELCOME)
    }

    pub fn sessions(&self) -> usize {
        self.sessions.len()
    }

    pub fn talking(&self, now: Instant) -> usize {
        self.sessions
            .values()
            .filter(|session| session.applicant.talks_at_once || session.talks_until > Some(now))
            .count()
    }

    pub fn talking_limit(&self, now: Instant) -> usize {
        match self.config.max_talking {
            0 => self.capacity.callers(self.config.max_load.into(), now),
            fixed => fixed,
        }
    }

    fn check_room(&self, is_request: bool, now: Instant) -> Result<(), Full> {
        let (limit, is_measured) = (self.talking_limit(now), self.config.max_talking == 0);
        // Requests yield to calls, so they take no room from them. They have as much of their own.
        let requests = if is_measured {
            self.sessions.values().filter(|session| session.applicant.talks_at_once).count()
        } else {
            0
        };
        let is_rush = is_measured && self.arrivals.at(now) > limit as f64;
        let is_fresh = |session: &&Session| session.first_turn.is_some_and(|first| now < first + LINGER / RUSH_PARTS);
        if self.talking(now) - requests >= limit {
            return Err(Full::Talking(limit));
        } else if is_request && requests >= limit.max(LEAST_REQUESTS) {
            return Err(Full::Talking(limit.max(LEAST_REQUESTS)));
        } else if is_rush && self.sessions.values().filter(is_fresh).count() >= limit.div_ceil(RUSH_PARTS as usize) {
            return Err(Full::Rush);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// With a measured limit of 10.
    fn admission(config: config::Server) -> Admission {
        let mut capacity = Capacity::default();
        let group = capacity.add_group(1);
        capacity.add_worker(group, 1, Duration::from_millis(450));
        Admission::new(config, capacity)
    }

    /// Lets callers in and has them talk, until one is refused.
    fn fill(admission: &mut Admission, talks_at_once: bool, now: Instant) -> Vec<SessionId> {
        let applicant = Applicant { talks_at_once, ..Applicant::default() };
        std::iter::from_fn(|| {
            admission.admit(applicant, now).ok().inspect(|id| admission.begin_turn(*id, now).unwrap())
        })
        .collect()
    }

    #[test]
    fn requests_have_a_limit_of_their_own_and_keep_no_caller_out() {
        let (mut admission, now) = (admission(config::Server::default()), Instant::now());
        let requests = fill(&mut admission, true, now);
        assert_eq!((requests.len(), fill(&mut admission, false, now).len()), (LEAST_REQUESTS, 10));
        assert!(fill(&mut admission, true, now + 4 * LINGER).is_empty());
        requests.into_iter().for_each(|id| admission.leave(id));
        assert!(fill(&mut admission, true, now).is_empty());
    }

    #[test]
    fn a_full_server_admits_nobody_until_a_session_leaves() {
        let (mut admission, now) =
            (admission(config::Server { max_sessions: 3, ..Default::default() }), Instant::now());
        let ids = fill(&mut admission, false, now);
        assert_eq!(admission.admit(Applicant::default(), now), Err(Full::Sessions(3)));
        admission.leave(ids[0]);
        assert!(admission.admit(Applicant::default(), now).is_ok_and(|id| !ids.contains(&id)));
    }

    #[test]
    fn listeners_cost_nothing_and_only_a_newcomer_is_turned_away() {
        let config = config::Server { max_sessions: 50, max_talking: 2, ..Default::default() };
        let (mut admission, now) = (admission(config), Instant::now());
        let listeners: Vec<_> = (0..40).map(|_| admission.admit(Default::default(), now).unwrap()).collect();
        let talkers = fill(&mut admission, false, now);
        assert_eq!((talkers.len(), admission.admit(Default::default(), now)), (2, Err(Full::Talking(2))));
        assert_eq!(admission.begin_turn(listeners[0], now), Err(Full::Talking(2)));

        let later = now + LINGER + SECOND;
        listeners[..2].iter().for_each(|id| admission.begin_turn(*id, later).unwrap());
        assert_eq!(admission.begin_turn(listeners[2], later), Err(Full::Talking(2)));
        assert_eq!(admission.begin_turn(talkers[0], later), Ok(()));
        listeners[..2].iter().for_each(|id| admission.begin_turn(*id, later + WELCOME).unwrap());
        assert_eq!(admission.begin_turn(talkers[1], later + WELCOME), Err(Full::Talking(2)));
    }

    #[test]
    fn a_group_that_fits_starts_at_once_and_a_crowd_a_few_at_a_time() {
        let started = |callers: usize| {
            let (mut admission, now) = (admission(config::Server::default()), Instant::now());
            assert_eq!(admission.talking_limit(now), 10);
            let mut waiting: Vec<_> = (0..callers).map(|_| admission.admit(Default::default(), now).unwrap()).collect();
            [0, 1, 3, 6].map(|seconds| {
                waiting.retain(|id| admission.begin_turn(*id, now + seconds * SECOND).is_err());
                callers - waiting.len()
            })
        };
        assert_eq!((started(10), started(100)), ([10; 4], [2, 2, 4, 6]));
    }
}
