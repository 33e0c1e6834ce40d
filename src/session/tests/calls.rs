//! Function calls against barge-in, speculation and time.

use super::*;
use crate::functions::{Tool, Tools};

fn with_tool(settings: Settings) -> Settings {
    Settings { tools: Tools { declared: [Tool::new("f", "", None).unwrap()].into(), ..Tools::default() }, ..settings }
}

impl World {
    fn latest_call(&self) -> String {
        let opened =
            |(event, _): &(Event, Stamp)| if let Event::CallOpened(r) = event { Some(r.clone()) } else { None };
        self.events.iter().rev().find_map(opened).unwrap().calls[0].call.id.clone()
    }

    fn answer(&mut self, call_id: &str) {
        let kind = ItemKind::FunctionCallOutput { call_id: call_id.into(), output: "Sunny.".into() };
        self.send(Command::CreateItem { item: NewItem { id: None, kind, content: Vec::new() }, place: Place::End });
    }
}

#[test]
fn a_speculation_makes_no_call_until_the_turn_has_ended() {
    let mut world = World::new(with_tool(openai()));
    world.words = CALL;
    world.append(&[&SPEECH[..], &silence(300)].concat());
    world.finish_jobs();
    assert_eq!((world.prompt(), world.events.len()), (vec![CALL], 1));
    world.append(&silence(500));
    world.finish_jobs();
    assert_eq!(world.story(), "started committed opened call completed");
    assert_eq!(world.jobs.iter().filter(|job| matches!(job, Job::Reply(_))).count(), 1);
}

#[test]
fn a_call_that_is_cancelled_while_it_is_written_is_never_made() {
    let mut world = World::new(with_tool(openai()));
    let item = NewItem { id: None, kind: ItemKind::Message(Role::User), content: vec![NewPart::Text(CALL.into())] };
    world.send(Command::CreateItem { item, place: Place::End });
    world.send(respond());
    // The whole of its arguments, and all but its end.
    world.deliver(world.reports.len() - 1);
    world.send(cancel());
    world.finish_jobs();
    assert_eq!(world.story(), "opened call cancelled");
    world.say("Never mind.");
    assert_eq!(world.prompt(), [CALL, "Never mind."]);
}

#[test]
fn a_call_outlives_a_barge_in_and_its_late_result_is_the_last_thing_said() {
    let mut world = World::new(with_tool(openai()));
    world.say(CALL);
    let call = world.latest_call();
    world.say("Hold on, please.");
    assert_eq!(world.prompt(), [CALL, "", "Hold on, please."]);
    world.wait(6000);
    world.answer(&call);
    world.send(respond());
    assert_eq!(world.prompt(), [CALL, "Hold on, please.", REPLY, "Sunny."]);
    world.story();
    world.answer("call_unknown");
    assert_eq!(world.story(), "InvalidCallResult");
}

#[test]
fn a_duplex_call_settles_once() {
    let settings = Settings { result_timeout: Some(Duration::from_secs(9)), ..with_tool(duplex(Mode::Native)) };
    let after_call = |act: fn(&mut World)| {
        let mut world = World::new(settings.clone());
        world.say(CALL);
        let call = world.latest_call();
        world.story();
        act(&mut world);
        world.answer(&call);
        world.finish_jobs();
        world.answer(&call);
        world.story().replace("listen ", "")
    };
    assert_eq!(after_call(|_| {}), "opened completed InvalidCallResult");
    assert_eq!(
        after_call(|world| world.wait(20_000)),
        "Wire(\"tool_result_timeout\") InvalidCallResult InvalidCallResult"
    );
    let stopped = after_call(|world| {
        world.say("Tell me more.");
        world.send(Command::BargeIn);
    });
    assert!(stopped.ends_with("] InvalidCallResult InvalidCallResult"), "{stopped}");
}
