//! Removes reasoning and tool calls from a streamed reply.

const SPANS: [(&str, &str); 2] = [("<think>", "</think>"), ("<tool_call>", "</tool_call>")];

#[derive(Default)]
pub struct HiddenSpans {
    /// Text that may yet turn out to be a tag.
    held: String,
    /// The tag that ends the span we are in.
    closing: Option<&'static str>,
}

impl HiddenSpans {
    /// For the reply to a prompt that ends like this. A chat template may open a span itself.
    pub fn after_prompt(end: &str) -> Self {
        let open = SPANS.iter().find(|(open, _)| end.trim_end().ends_with(open));
        Self { held: String::new(), closing: open.map(|(_, close)| *close) }
    }

    /// Takes more of the reply, and gives whatever is now known to lie outside a span.
    pub fn push(&mut self, text: &str, is_last: bool) -> String {
        let mut visible = String::new();
        text.chars().for_each(|c| self.take(c, &mut visible));
        if is_last {
            self.release(&mut visible);
        }
        visible
    }

    fn take(&mut self, c: char, visible: &mut String) {
        if c == '<' {
            self.release(visible);
        }
        self.held.push(c);
        let held = self.held.as_str();
        // A closing tag with no opening one is dropped too.
        let tags = SPANS.iter().flat_map(|&(open, close)| [(open, Some(close)), (close, None)]);
        let mut expected = tags.filter(|(tag, _)| self.closing.is_none_or(|closing| closing == *tag));
        match expected.find(|(tag, _)| tag.starts_with(held)) {
            Some((tag, closing)) if tag == held => *self = Self { held: String::new(), closing },
            Some(_) => {}
            None => self.release(visible),
        }
    }

    /// Gives up on the held text being a tag.
    fn release(&mut self, visible: &mut String) {
        if self.closing.is_none() {
            visible.push_str(&self.held);
        }
        self.held.clear();
    }
}
