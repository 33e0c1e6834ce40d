//! Every living session, to be found again by a resume or a sideband, or told of a shutdown.

use std::collections::HashMap;
use std::sync::Arc;

use actix::prelude::*;

use super::actor::{Session, WindDown};
use crate::engine::Tenant;

/// Ended sessions leave it whenever a new one enters, so it holds no more than the server's limit.
#[derive(Default)]
pub struct Directory {
    sessions: HashMap<(Name, Tenant), Addr<Session>>,
    winding_down: Option<WindDown>,
}

/// A call goes by an id of its own, and no other session can be found as one.
#[derive(PartialEq, Eq, Hash)]
pub enum Name {
    Session(Arc<str>),
    Call(Arc<str>),
}

#[derive(Message)]
#[rtype(result = "()")]
pub struct Enter(pub Name, pub Tenant, pub Addr<Session>);

/// To another tenant, a session does not exist.
#[derive(Message)]
#[rtype(result = "Option<Addr<Session>>")]
pub struct Find(pub Name, pub Tenant);

impl Actor for Directory {
    type Context = Context<Self>;
}

impl Handler<Enter> for Directory {
    type Result = ();

    fn handle(&mut self, Enter(id, tenant, session): Enter, _: &mut Context<Self>) {
        self.winding_down.into_iter().for_each(|order| session.do_send(order));
        self.sessions.retain(|_, session| session.connected());
        self.sessions.insert((id, tenant), session);
    }
}

impl Handler<Find> for Directory {
    type Result = Option<Addr<Session>>;

    fn handle(&mut self, Find(id, tenant): Find, _: &mut Context<Self>) -> Self::Result {
        self.sessions.get(&(id, tenant)).filter(|session| session.connected()).cloned()
    }
}

impl Handler<WindDown> for Directory {
    type Result = ();

    fn handle(&mut self, order: WindDown, _: &mut Context<Self>) {
        self.winding_down = Some(order);
        self.sessions.values().for_each(|session| session.do_send(order));
    }
}
