//! Segments as SubRip and WebVTT cues.

use super::segments::Segment;

/// SubRip has no escapes, and players take `<i>` and `{\an8}` for markup. A word joiner, which is not shown, stops that.
pub fn srt(segments: &[Segment]) -> String {
    let cue = |(number, segment)| {
        let text = line(segment).replace('<', "<\u{2060}").replace('{', "{\u{2060}").replace("-->", "--\u{2060}>");
        format!("{number}\n{}\n{text}\n\n", timing(segment, ','))
    };
    (1_usize..).zip(segments).map(cue).collect()
}

pub fn vtt(segments: &[Segment]) -> String {
    let cue = |segment| {
        let text = line(segment).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        format!("{}\n{text}\n\n", timing(segment, '.'))
    };
    ["WEBVTT\n\n".to_owned()].into_iter().chain(segments.iter().map(cue)).collect()
}

/// An empty line would end the cue.
fn line(segment: &Segment) -> String {
    segment.text().replace(char::is_control, " ").split_whitespace().collect::<Vec<_>>().join(" ")
}

fn timing(segment: &Segment, point: char) -> String {
    let clock =
        |ms: u64| format!("{:02}:{:02}:{:02}{point}{:03}", ms / 3_600_000, ms / 60_000 % 60, ms / 1000 % 60, ms % 1000);
    let (start, end) = segment.span_ms();
    format!("{} --> {}", clock(start), clock(end.max(start + 1)))
}

#[cfg(test)]
mod tests {
    use super::super::segments::split;
    use super::super::segments::tests::words;
    use super::*;

    #[test]
    fn text_stays_text_and_times_pass_an_hour() {
        let mut words = words("<b>R&D\n\n--> {x}. Bye.");
        (words[2].start_ms, words[2].end_ms) = (3_723_004, 3_723_004);
        assert_eq!(
            vtt(&split(&words)),
            "WEBVTT\n\n00:00:00.000 --> 00:00:00.600\n&lt;b&gt;R&amp;D --&gt; {x}.\n\n01:02:03.004 --> 01:02:03.005\nBye.\n\n"
        );
        assert_eq!(
            srt(&split(&words)).replace('\u{2060}', "_"),
            "1\n00:00:00,000 --> 00:00:00,600\n<_b>R&D --_> {_x}.\n\n2\n01:02:03,004 --> 01:02:03,005\nBye.\n\n"
        );
    }
}
