//! The items of a conversation, in order, and the messages that a thinker reads them as.

use std::collections::{HashMap, HashSet, VecDeque};

use super::turns::is_sentence;
use super::vision::EmbeddingCache;
use crate::config;
use crate::engine::{self, Embeddings, MAX_SOUND_SECONDS, Message, Transcript};
use crate::functions::Call;
use crate::media::Picture;
use crate::protocol::{Code, Error, Item, ItemKind, ItemStatus, Part, Place, Role};

#[derive(Clone, Default)]
pub struct Conversation {
    items: VecDeque<Item>,
    /// The latest speech as a thinker that hears reads it, oldest first.
    heard: VecDeque<Heard>,
}

#[derive(Clone)]
struct Heard {
    item_id: String,
    part: usize,
    duration_ms: u64,
    sounds: Vec<Embeddings>,
}

/// Speech, which is its sounds if there are any, and otherwise its words.
pub fn spoken(role: engine::Role, words: &str, sounds: &[Embeddings]) -> Message {
    let (text, transcript) = if sounds.is_empty() { (words, "") } else { ("", words) };
    Message { media: sounds.into(), transcript: transcript.into(), ..Message::new(role, text) }
}

pub fn new_id(prefix: &str) -> String {
    format!("{prefix}_{:032x}", fastrand::u128(..))
}

/// A turn with no transcript yet.
pub fn user_speech(id: String, duration_ms: u64) -> Item {
    let content = vec![Part::Audio { transcript: None, duration_ms }];
    Item { id, kind: ItemKind::Message(Role::User), status: ItemStatus::Completed, content }
}

pub fn not_found(item_id: &str) -> Error {
    Error::new(Code::ItemNotFound, format!("the conversation has no item {item_id:.80}")).at("item_id")
}

pub fn size(item: &Item) -> usize {
    let call = match &item.kind {
        ItemKind::Message(_) => 0,
        ItemKind::FunctionCall { call_id, name, arguments, extra } => {
            call_id.len() + name.len() + arguments.len() + extra.as_ref().map_or(0, |extra| extra.to_string().len())
        }
        ItemKind::FunctionCallOutput { call_id, output } => call_id.len() + output.len(),
    };
    item.id.len() + call + item.content.iter().map(|part| 32 + text(part).len()).sum::<usize>()
}

fn text(part: &Part) -> &str {
    match part {
        Part::Text(text) => text,
        Part::Image(_) => "",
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

    /// Updates the item with this one's id, unless it has gone.
    pub fn replace(&mut self, item: Item) {
        if let Some(own) = self.get_mut(&item.id) {
            *own = item;
        }
    }

    fn get_mut(&mut self, id: &str) -> Option<&mut Item> {
        self.items.iter_mut().rfind(|item| item.id == id)
    }

    /// Gives the id of the item before it.
    pub fn push(&mut self, item: Item) -> Option<String> {
        let previous = self.last_id();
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
        // A client may use again the id of an item that has gone.
        self.heard.retain(|heard| heard.item_id != item.id);
        self.items.insert(index, item);
        Ok(index.checked_sub(1).map(|before| self.items[before].id.clone()))
    }

    /// Puts an item after another or in its stead, and at the end if that is gone. Gives the id of the item before it.
    pub fn put(&mut self, item: Item, other: &str, replaces: bool) -> Option<String> {
        let Ok(mut index) = self.position(other) else { return self.push(item) };
        if replaces {
            self.items[index] = item;
        } else {
            index += 1;
            self.items.insert(index, item);
        }
        index.checked_sub(1).map(|before| self.items[before].id.clone())
    }

    pub fn has_call(&self, id: &str) -> bool {
        self.items.iter().any(|item| matches!(&item.kind, ItemKind::FunctionCall { call_id, .. } if call_id == id))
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
            // System messages at the start are instructions. They stay, up to half of each limit.
            let mut room = max_bytes / 2;
            let fits = |item: &&Item| room.checked_sub(size(item)).map(|left| room = left).is_some();
            let leading = self.items.iter().take_while(|item| item.kind == ItemKind::Message(Role::System));
            let kept = leading.take(max_items / 2).take_while(fits).count();
            while self.items.len() > kept + 1
                && (self.items.len() > max_items - max_items / 4 || bytes > max_bytes - max_bytes / 4)
            {
                bytes -= self.items.remove(kept).map_or(0, |item| size(&item));
            }
        }
        self.keep_images(config.max_images.get() as usize);
    }

    /// Forgets all but this many of the newest.
    pub fn keep_images(&mut self, count: usize) {
        self.images().rev().filter(|image| image.is_some()).skip(count).for_each(|image| *image = None);
    }

    fn images(&mut self) -> impl DoubleEndedIterator<Item = &mut Option<Picture>> {
        let parts = self.items.iter_mut().flat_map(|item| &mut item.content);
        parts.filter_map(|part| if let Part::Image(image) = part { Some(image) } else { None })
    }

    pub fn forget(&mut self, picture: &Picture) {
        self.images().for_each(|image| drop(image.take_if(|own| own == picture)));
    }

    fn up_to(&self, before: Option<&str>) -> impl Iterator<Item = &Item> {
        self.items.iter().take_while(move |item| Some(item.id.as_str()) != before)
    }

    pub fn pictures(&self, before: Option<&str>) -> Vec<Picture> {
        let parts = self.up_to(before).flat_map(|item| &item.content);
        parts.filter_map(|part| if let Part::Image(image) = part { image.clone() } else { None }).collect()
    }

    /// All that an item says.
    pub fn words(&self, id: &str) -> String {
        self.get(id).iter().flat_map(|item| &item.content).map(text).collect::<Vec<_>>().join(" ")
    }

    pub fn id_before(&self, id: &str) -> Option<String> {
        Some(self.items[self.position(id).ok()?.checked_sub(1)?].id.clone())
    }

    pub fn last_id(&self) -> Option<String> {
        self.items.back().map(|item| item.id.clone())
    }

    /// The ids of the user's items that come right before the item `answer`, or at the end.
    pub fn question(&self, answer: Option<&str>) -> Vec<String> {
        let earlier = self.items.range(..self.up_to(answer).count()).rev();
        earlier.take_while(|item| item.kind == ItemKind::Message(Role::User)).map(|item| item.id.clone()).collect()
    }

    /// Leaves the user's last words last, for the answer that is coming. Gives the id of the item before it.
    pub fn insert_before_question(&mut self, item: Item) -> Option<String> {
        let index = self.items.len() - self.question(None).len();
        self.items.insert(index, item);
        index.checked_sub(1).map(|before| self.items[before].id.clone())
    }

    /// Removes a question, and its answer if it has one.
    pub fn withdraw_question(&mut self, answer: Option<&str>) {
        let question = self.question(answer);
        self.items.retain(|item| !question.contains(&item.id) && Some(item.id.as_str()) != answer);
    }

    pub fn set_transcript(&mut self, id: &str, index: usize, words: &str) {
        if let Some(Part::Audio { transcript, .. }) = self.get_mut(id).and_then(|item| item.content.get_mut(index)) {
            *transcript = Some(words.into());
        }
    }

    pub fn set_speech(&mut self, id: &str, index: usize, Transcript { text, sounds, .. }: &Transcript) {
        self.set_transcript(id, index, text);
        self.set_sounds(id, index, sounds);
    }

    /// Past the limit, speech goes back to being its transcript: half at a time, since that costs the thinker its cache.
    fn set_sounds(&mut self, id: &str, part: usize, sounds: &[Embeddings]) {
        let limit = MAX_SOUND_SECONDS as u64 * 1000;
        let Some(&Part::Audio { duration_ms, .. }) = self.get(id).and_then(|item| item.content.get(part)) else {
            return;
        };
        if sounds.is_empty() || duration_ms > limit {
            return;
        }
        // Even the shortest sound is a token, so it counts for a token's time.
        let duration_ms = duration_ms.max(80);
        let mut total = duration_ms + self.heard.iter().map(|heard| heard.duration_ms).sum::<u64>();
        let kept = if total > limit { limit / 2 } else { limit };
        while total > kept
            && let Some(oldest) = self.heard.pop_front()
        {
            total -= oldest.duration_ms;
        }
        self.heard.push_back(Heard { item_id: id.into(), part, duration_ms, sounds: sounds.into() });
    }

    /// The instructions, and then every message that has words or a picture which has been seen, up to the item `before`.
    ///
    /// A call stands where its result does, so that a late result is still the last thing said. A spoken reply whose
    /// id is in `played` has those words. `next` is a message that is not an item yet.
    pub fn messages(
        &self,
        instructions: &str,
        before: Option<&str>,
        played: &HashMap<&str, &str>,
        cache: &EmbeddingCache,
        next: Option<Message>,
    ) -> Vec<Message> {
        let (mut calls, mut answered) = (HashMap::new(), HashSet::new());
        for item in self.up_to(before) {
            match &item.kind {
                ItemKind::FunctionCall { call_id, name, arguments, extra } if item.status == ItemStatus::Completed => {
                    calls.insert(
                        call_id,
                        Call {
                            id: call_id.clone(),
                            name: name.clone(),
                            arguments: arguments.clone(),
                            extra: extra.clone(),
                        },
                    );
                }
                ItemKind::FunctionCallOutput { call_id, .. } => drop(answered.insert(call_id)),
                _ => {}
            }
        }
        let result = |call_id, output: &str| {
            let call = calls.get(call_id).cloned();
            Vec::from_iter(call.is_some().then(|| Message { call, ..Message::new(engine::Role::Tool, output) }))
        };
        let said = self.up_to(before).flat_map(|item| {
            let role = match &item.kind {
                ItemKind::Message(Role::System) => engine::Role::System,
                ItemKind::Message(Role::User) => engine::Role::User,
                ItemKind::Message(Role::Assistant) => engine::Role::Assistant,
                ItemKind::FunctionCall { call_id, .. } if answered.contains(call_id) => return Vec::new(),
                ItemKind::FunctionCall { call_id, .. } => return result(call_id, ""),
                ItemKind::FunctionCallOutput { call_id, output } => {
                    return result(call_id, if output.is_empty() { "Done." } else { output });
                }
            };
            let message = |(index, part): (usize, &Part)| {
                if let Some(heard) = self.heard.iter().rfind(|heard| heard.part == index && heard.item_id == item.id) {
                    return spoken(role, text(part), &heard.sounds);
                }
                if let (0, Part::Audio { .. }, Some(words)) = (index, part, played.get(item.id.as_str())) {
                    return Message::new(role, *words);
                }
                let embeddings = if let Part::Image(Some(picture)) = part { cache.get(picture) } else { None };
                Message { media: embeddings.cloned().into_iter().collect(), ..Message::new(role, text(part)) }
            };
            item.content.iter().enumerate().map(message).collect()
        });
        without_blanks([Message::new(engine::Role::System, instructions)].into_iter().chain(said).chain(next))
    }
}

/// Where no word of a reply was heard, the user's words on both sides of it become one turn. A thinker would answer the
/// earlier request, which the caller has just talked over, unless it is told.
fn without_blanks(messages: impl Iterator<Item = Message>) -> Vec<Message> {
    let (mut kept, mut follows_unheard) = (Vec::<Message>::new(), false);
    for mut message in messages {
        if message.text.trim().is_empty() && message.media.is_empty() && message.call.is_none() {
            let is_asked = kept.last().is_some_and(|last| last.role == engine::Role::User);
            follows_unheard |= is_asked && message.role == engine::Role::Assistant;
            continue;
        }
        // Anything less than a sentence is the rest of the earlier one.
        let stands_alone = !message.text.starts_with(char::is_lowercase) && is_sentence(&message.text);
        if std::mem::take(&mut follows_unheard) && stands_alone && message.role == engine::Role::User {
            message.text.insert_str(0, "\n\nFirst answer this: ");
        }
        kept.push(message);
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn speech_is_read_as_sound_until_there_is_too_much() {
        let mut conversation = Conversation::default();
        let as_sound = [50, 50, 50, 20, 200, 10].map(|seconds: u64| {
            let content = vec![Part::Audio { transcript: Some("Words.".into()), duration_ms: 1000 * seconds }];
            let (id, kind) = (new_id("item"), ItemKind::Message(Role::User));
            conversation.push(Item { id: id.clone(), kind, status: ItemStatus::Completed, content });
            conversation.set_sounds(&id, 0, &[Embeddings::new(vec![0.0], 1)]);
            let messages = conversation.messages("", None, &HashMap::new(), &EmbeddingCache::default(), None);
            assert!(messages.iter().all(|message| message.text.is_empty() != message.media.is_empty()));
            messages.iter().map(|message| if message.text.is_empty() { 's' } else { 'w' }).collect::<String>()
        });
        assert_eq!(as_sound, ["s", "ss", "sss", "wwss", "wwssw", "wwssws"]);
    }

    #[test]
    fn leading_system_messages_outlast_the_turns_but_cannot_fill_the_conversation() {
        let config = config::Session { max_items: 8.try_into().unwrap(), ..Default::default() };
        let kept = |systems: usize| {
            let mut conversation = Conversation::default();
            for number in 0..21 {
                let kind = ItemKind::Message(if number < systems { Role::System } else { Role::User });
                conversation.push(Item {
                    id: number.to_string(),
                    kind,
                    status: ItemStatus::Completed,
                    content: vec![],
                });
                conversation.trim(&config);
            }
            conversation.items.iter().map(|item| item.id.as_str()).collect::<Vec<_>>().join(" ")
        };
        assert_eq!([0, 1, 21].map(kept), ["15 16 17 18 19 20", "0 16 17 18 19 20", "0 1 2 3 19 20"]);
    }
}
