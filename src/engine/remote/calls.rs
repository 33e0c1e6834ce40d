//! A streamed reply's calls, put together from pieces that may alternate between them.

use serde_json::Value;

use super::stream::Failure;
use crate::engine::job::CallPiece;
use crate::engine::thinker::Piece;
use crate::functions::{MAX_CALLS, Tools};

/// The first call is passed on as it comes, and the others once the reply is complete.
pub struct Calls<'a> {
    tools: &'a Tools,
    /// With any past the limit, which an endpoint that ignores `parallel_tool_calls` may make.
    all: Vec<Call>,
}

#[derive(Default)]
struct Call {
    index: Option<u64>,
    id: Option<String>,
    name: String,
    arguments: String,
    extra: Option<Value>,
}

impl<'a> Calls<'a> {
    pub fn new(tools: &'a Tools) -> Self {
        Self { tools, all: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Gives the number of bytes that the piece adds.
    pub fn take(&mut self, piece: &Value, out: &mut Vec<Piece>) -> Result<usize, Failure> {
        let (index, id) = (piece["index"].as_u64(), piece["id"].as_str().filter(|id| !id.is_empty()));
        let name = piece["function"]["name"].as_str().filter(|name| !name.is_empty());
        // Some servers give every call one index, or none, and tell them apart by id.
        let is_own = |call: &Call| match id {
            Some(_) if id == call.id.as_deref() && index == call.index => true,
            Some(_) if name.is_some() => false,
            _ => index == call.index && (index.is_some() || name.is_none()),
        };
        let known = self.all.iter().rposition(is_own);
        let at = known.unwrap_or(self.all.len());
        if known.is_none() {
            let name = name.ok_or("sent a part of a call out of order")?;
            let is_offered = self.tools.callable().into_iter().any(|place| self.tools.declared[place].name == name);
            if at == 4 * MAX_CALLS {
                return Err("went on past any limit on a reply".into());
            } else if !is_offered && at < self.tools.max_calls() {
                return Err(Failure { cause: "called a function that it was not offered".into(), quote: name.into() });
            }
            self.all.push(Call { index, id: id.map(Into::into), name: name.into(), ..Call::default() });
            out.extend((at == 0).then(|| Piece::Call(CallPiece::Name(name.into()))));
        }
        let text = match &piece["function"]["arguments"] {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            whole => whole.to_string(),
        };
        let (call, extra) = (&mut self.all[at], piece.get("extra_content").filter(|extra| extra.is_object()));
        let added = name.filter(|_| known.is_none()).map_or(0, str::len) + text.len();
        call.arguments += &text;
        call.extra = extra.cloned().or(call.extra.take());
        out.extend((at == 0).then_some(Piece::Call(CallPiece::Arguments(text))));
        Ok(added + extra.map_or(0, |extra| extra.to_string().len()))
    }

    pub fn finish(&mut self, out: &mut Vec<Piece>) -> Result<(), Failure> {
        for (at, Call { name, arguments, extra, .. }) in self.all.iter().take(self.tools.max_calls()).enumerate() {
            let is_blank = arguments.trim().is_empty();
            if !is_blank && !serde_json::from_str::<Value>(arguments).is_ok_and(|value| value.is_object()) {
                return Err("made a call whose arguments are no JSON object".into());
            }
            let held = (at > 0).then(|| [CallPiece::Name(name.clone()), CallPiece::Arguments(arguments.clone())]);
            // Gemini signs only a reply's first call, and any of them may be the first to get its result.
            let extra = extra.as_ref().or(self.all[0].extra.as_ref());
            let rest = [is_blank.then(|| CallPiece::Arguments("{}".into())), extra.cloned().map(CallPiece::Extra)];
            out.extend(held.into_iter().flatten().chain(rest.into_iter().flatten()).map(Piece::Call));
        }
        Ok(())
    }
}
