//! The items of a conversation, in order, and the messages that a thinker reads them as.

use std::collections::VecDeque;

use crate::config;
use crate::engine::{self, Message};
use crate::protocol::{Code, Error, Item, ItemKind, Part, Place, Role};

#[derive(Clone, Default)]
pub struct Conversation {
    items: VecDeque<Item>,
}

pub fn new_id(prefix: &str) -> String {
    format!("{prefix}_{:032x}", fastrand::u128(..))
}

pub fn not_found(item_id: &str) -> Error {
    Error::new(Code::ItemNotFound, format!("the conversation has no item {item_id:.80}")).at("item_id")
}

pub fn size(item: &Item) -> usize {
    let call = match &item.kind {
        ItemKind::Message(_) => 0,
        ItemKind::FunctionCall { call_id, name, arguments } => call_id.len() + name.len() + arguments.len(),
        ItemKind::FunctionCallOutput { call_id, output } => call_id.len() + output.len(),
    };
    item.id.len() + call + item.content.iter().map(|part| 32 + text(part).len()).sum::<usize>()
}

fn text(part: &Part) -> &str {
    match part {
        Part::Text(text) => text,
        Part::Audio { transcript, .. } => transcript.as_deref().unwrap_or_default(),
    }
}

impl Conversation {
    pub fn len(&self) -> usize {
        self.items.len()
    }

    pub fn get(&self, id: &str) -> Option<&Item> {
        self.items.iter().rfind(|item| item.id == id)
    }

    pub fn get_mut(&mut self, id: &str) -> Option<&mut Item> {
        self.items.iter_mut().rfind(|item| item.id == id)
    }

    /// Gives the id of the item before it.
    pub fn push(&mut self, item: Item) -> Option<String> {
        let previous = self.items.back().map(|item| item.id.clone());
        self.items.push_back(item);
        previous
    }

    pub fn insert(&mut self, item: Item, place: &Place) -> Result<Option<String>, Error> {
        if self.get(&item.id).is_some() {
            let message = format!("the conversation already has an item {}", item.id);
            return Err(Error::new(Code::ItemExists, message).at("item.id"));
        }
        let index = match place {
            Place::Start => 0,
            Place::After(id) => self.position(id).map_err(|error| error.at("previous_item_id"))? + 1,
            Place::End => self.items.len(),
        };
        self.items.insert(index, item);
        Ok(index.checked_sub(1).map(|before| self.items[before].id.clone()))
    }

    pub fn remove(&mut self, id: &str) -> Result<(), Error> {
        self.items.remove(self.position(id)?);
        Ok(())
    }

    fn position(&self, id: &str) -> Result<usize, Error> {
        self.items.iter().rposition(|item| item.id == id).ok_or_else(|| not_found(id))
    }

    /// Drops the oldest items once it is over a limit: a quarter at a time, since each cut costs the thinker its cache.
    pub fn trim(&mut self, config: &config::Session) {
        let (max_items, max_bytes) = (config.max_items.get() as usize, config.max_history_bytes.get() as usize);
        let mut bytes: usize = self.items.iter().map(size).sum();
        if self.items.len() > max_items || bytes > max_bytes {
            while self.items.len() > 1
                && (self.items.len() > max_items - max_items / 4 || bytes > max_bytes - max_bytes / 4)
            {
                bytes -= self.items.pop_front().map_or(0, |item| size(&item));
            }
        }
    }

    pub fn set_transcript(&mut self, id: &str, index: usize, words: &str) {
        if let Some(Part::Audio { transcript, .. }) = self.get_mut(id).and_then(|item| item.content.get_mut(index)) {
            *transcript = Some(words.into());
        }
    }

    /// The instructions, and then every message that has words, up to the item `before`.
    pub fn messages(&self, instructions: &str, before: Option<&str>) -> Vec<Message> {
        let said = self.items.iter().take_while(|item| Some(item.id.as_str()) != before).flat_map(|item| {
            let role = match item.kind {
                ItemKind::Message(Role::System) => Some(engine::Role::System),
                ItemKind::Message(Role::User) => Some(engine::Role::User),
                ItemKind::Message(Role::Assistant) => Some(engine::Role::Assistant),
                ItemKind::FunctionCall { .. } | ItemKind::FunctionCallOutput { .. } => None,
            };
            item.content.iter().filter_map(move |part| Some((role?, text(part))))
        });
        let all = [(engine::Role::System, instructions)].into_iter().chain(said);
        all.filter(|(_, text)| !text.trim().is_empty())
            .map(|(role, text)| Message { role, text: text.into() })
            .collect()
    }
}
