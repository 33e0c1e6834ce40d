//! The items that a client writes itself.

use std::sync::Arc;

use super::Dialogue;
use super::committing::Transcribing;
use crate::engine::Job;
use crate::protocol::*;
use crate::session::conversation::{Conversation, new_id, not_found, size};
use crate::session::input::SAMPLES_PER_MS;

/// The audio of one part of an item.
struct Recording {
    item_id: String,
    index: usize,
    samples: Arc<[f32]>,
}

impl Dialogue {
    pub(super) fn create_item(&mut self, new: NewItem, place: &Place) -> Result<(), Error> {
        let mut recordings = Vec::new();
        let item = self.read_item(new, &mut recordings)?;
        let answered = if let ItemKind::FunctionCallOutput { call_id, .. } = &item.kind { Some(call_id) } else { None };
        answered.map_or(Ok(()), |call_id| self.check_result(call_id))?;
        let previous_item_id = self.conversation.insert(item.clone(), place)?;
        answered.into_iter().for_each(|call_id| self.take_result(call_id));
        self.open_messages();
        self.conversation.trim(&self.config);
        self.commits.is_unanswered = true;
        self.vision.feed.onset = None;
        if item.kind == ItemKind::Message(Role::User) {
            self.heed_words(&item.id, &self.conversation.words(&item.id), false);
        }
        // For a client that has no other way to send video.
        if let Some(Part::Image(Some(picture))) = item.content.iter().rfind(|part| matches!(part, Part::Image(_)))
            && self.settings.speaks_first()
        {
            self.take_frame(picture.clone(), false);
        }
        self.emit(Event::ItemCreated { item, previous_item_id });
        self.transcribe(recordings);
        Ok(())
    }

    pub(super) fn retrieve_item(&mut self, item_id: &str) -> Result<(), Error> {
        self.record_what_was_heard();
        let item = self.conversation.get(item_id).ok_or_else(|| not_found(item_id))?;
        self.emit(Event::ItemRetrieved(item.clone()));
        Ok(())
    }

    pub(super) fn delete_item(&mut self, item_id: String) -> Result<(), Error> {
        self.conversation.remove(&item_id)?;
        self.watch.end(Some(&item_id));
        self.emit(Event::ItemDeleted { item_id });
        Ok(())
    }

    /// A conversation for one response alone.
    pub(super) fn gather_input(&mut self, items: Vec<InputItem>) -> Result<Conversation, Error> {
        if items.len() > self.config.max_items.get() as usize {
            let message = format!("a response's input may have {} items", self.config.max_items);
            return Err(Error::new(Code::InputBackpressure, message).at("response.input"));
        }
        self.record_what_was_heard();
        let (mut input, mut recordings, mut bytes) = (Conversation::default(), Vec::new(), 0);
        for item in items {
            let item = match item {
                InputItem::Reference(id) => self.conversation.get(&id).ok_or_else(|| not_found(&id))?.clone(),
                InputItem::New(new) => self.read_item(NewItem { id: None, ..new }, &mut recordings)?,
            };
            bytes += size(&item);
            self.check_size(bytes)?;
            input.push(item);
        }
        input.keep_images(self.max_images());
        self.transcribe(recordings);
        Ok(input)
    }

    fn read_item(&mut self, new: NewItem, recordings: &mut Vec<Recording>) -> Result<Item, Error> {
        self.check_images(new.content.iter().filter(|part| matches!(part, NewPart::Image(_))).count())?;
        let (id, mut content) = (new.id.unwrap_or_else(|| new_id("item")), Vec::new());
        for (index, part) in new.content.into_iter().enumerate() {
            content.push(match part {
                NewPart::Text(text) => Part::Text(text),
                NewPart::Image(picture) => Part::Image(Some(picture)),
                // The append buffer has decoded all that came without a transcript.
                NewPart::Audio { transcript, .. } => Part::Audio { transcript, duration_ms: 0 },
                NewPart::Samples(samples) => {
                    let duration_ms = samples.len() as u64 / SAMPLES_PER_MS;
                    recordings.push(Recording { item_id: id.clone(), index, samples });
                    Part::Audio { transcript: None, duration_ms }
                }
            });
        }
        let item = Item { id, kind: new.kind, status: ItemStatus::Completed, content };
        self.check_size(size(&item))?;
        Ok(item)
    }

    fn max_images(&self) -> usize {
        self.capabilities.max_pictures.min(self.config.max_images.get() as usize)
    }

    fn check_images(&mut self, count: usize) -> Result<(), Error> {
        let limit = self.max_images();
        match limit {
            _ if count <= limit => self.vision.is_open |= count > 0,
            0 => return Err(Error::new(Code::Unsupported, "this server cannot see images")),
            _ => return Err(Error::new(Code::InputBackpressure, format!("one message may hold {limit} images"))),
        }
        Ok(())
    }

    fn check_size(&self, bytes: usize) -> Result<(), Error> {
        match self.config.max_history_bytes.get() {
            limit if bytes > limit as usize => Err(Error::new(
                Code::InputBackpressure,
                format!("the text is longer than a conversation's limit of {limit} bytes"),
            )),
            _ => Ok(()),
        }
    }

    fn transcribe(&mut self, recordings: Vec<Recording>) {
        for Recording { item_id, index, samples } in recordings {
            let audio_ms = samples.len() as u64 / SAMPLES_PER_MS;
            let job = self.jobs.submit(Job::Upload(self.utterance_of(samples)));
            self.transcribing.push(Transcribing {
                job,
                earlier: Default::default(),
                item_id,
                index,
                audio_ms,
                answer: None,
            });
        }
    }
}
