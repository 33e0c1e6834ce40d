//! How much of a long conversation a spoken reply, or a remote thinker, is shown.

use crate::engine::{Message, Role};

/// Leaves out the oldest turns until about `tokens` are left, and never the last exchange or a system message.
///
/// A cut costs the thinker its cache. So cuts are half the limit apart, and depend only on what came before the last
/// reply: the next prompt's prefix is known, and can be prefilled, while that reply is still being heard.
pub fn recent(mut messages: Vec<Message>, tokens: usize) -> Vec<Message> {
    let first = messages.iter().take_while(|message| message.role == Role::System).count();
    let last_reply = messages.iter().rposition(|message| message.role == Role::Assistant).unwrap_or(first);
    let mut left: usize = messages[first..last_reply].iter().map(Message::rough_tokens).sum();
    let (mut cut, mut passed) = (first, 0);
    for at in first..last_reply {
        let opens_turn = at > first && messages[at].role == Role::User && messages[at - 1].role != Role::User;
        if left > tokens && passed >= tokens / 2 && opens_turn {
            (cut, left, passed) = (at, left - passed, 0);
        }
        passed += messages[at].rough_tokens();
    }
    let mut places = 0..;
    messages.retain(|message| places.next() >= Some(cut) || message.role == Role::System);
    messages
}

/// Leaves out the last exchange too, while the text is more than `tokens`. Otherwise one long message or result would
/// fail every reply after it. The user's last words and what follows them stay.
pub fn within(mut messages: Vec<Message>, tokens: usize) -> Vec<Message> {
    let mut bytes: usize = messages.iter().map(|message| message.text.len()).sum();
    let mut earlier = 0..messages.iter().rposition(|message| message.role == Role::User).unwrap_or(0);
    messages.retain(|message| {
        let goes = earlier.next().is_some() && bytes / 4 > tokens && message.role != Role::System;
        bytes -= if goes { message.text.len() } else { 0 };
        !goes
    });
    messages
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cuts_are_rare_and_are_known_before_the_question() {
        let mut messages = vec![Message::new(Role::System, "Be brief.")];
        let (mut random, mut beginnings) = (fastrand::Rng::with_seed(1), Vec::new());
        for turn in 0..100 {
            messages.push(Message::new(Role::User, format!("Question {turn}?")));
            messages.push(Message::new(Role::Assistant, "word ".repeat(random.usize(1..60))));
            let ahead = recent(messages.clone(), 1000);
            let mut interrupted = messages.clone();
            interrupted[2 * turn + 2].text.truncate(4);
            interrupted.push(Message::new(Role::User, "long ".repeat(500)));
            assert_eq!(recent(interrupted, 1000)[..ahead.len() - 1], ahead[..ahead.len() - 1]);

            let kept: usize = ahead[1..ahead.len() - 1].iter().map(Message::rough_tokens).sum();
            assert!(kept <= 1000 && (kept > 400 || turn < 20) && ahead[0] == messages[0], "{kept}");
            beginnings.push(ahead[1].text.clone());
        }
        beginnings.dedup();
        assert!((6..12).contains(&beginnings.len()), "{beginnings:?}");
    }

    #[test]
    fn the_last_exchange_stays_however_long() {
        let roles = [Role::User, Role::Assistant, Role::User, Role::Assistant, Role::User];
        let messages = roles.map(|role| Message::new(role, "word ".repeat(500)));
        assert_eq!(recent(messages.to_vec(), 100), messages[2..]);
    }

    #[test]
    fn a_result_that_can_never_fit_goes_once_the_user_has_spoken_again() {
        let said = [(Role::System, 1), (Role::User, 1), (Role::Tool, 500), (Role::User, 1), (Role::User, 1)];
        let messages = said.map(|(role, words)| Message::new(role, "word ".repeat(words)));
        assert_eq!(within(messages.to_vec(), 100), [&messages[..1], &messages[3..]].concat());
        assert_eq!(within(messages[..3].to_vec(), 100), messages[..3]);
        assert_eq!(within(messages.to_vec(), 1000), messages);
    }
}
