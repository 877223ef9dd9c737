//! Errors that name a field, and the escaping of users' text in messages.

use std::borrow::Cow;
use std::fmt;

/// How many problems one error message lists.
const MAX_SHOWN: usize = 50;

/// The path of a field, shown as `spec.containers[0].image`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FieldPath(Vec<Segment>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Segment {
    Name(Cow<'static, str>),
    Index(usize),
}

impl FieldPath {
    pub(crate) fn of(names: &[&'static str]) -> Self {
        Self(names.iter().map(|name| Segment::Name(Cow::Borrowed(name))).collect())
    }

    pub(crate) fn name(&self, name: impl Into<Cow<'static, str>>) -> Self {
        self.join(&[Segment::Name(name.into())])
    }

    pub(crate) fn index(&self, index: usize) -> Self {
        self.join(&[Segment::Index(index)])
    }

    pub(crate) fn join(&self, rest: &[Segment]) -> Self {
        Self([&self.0, rest].concat())
    }

    pub(crate) fn segments(&self) -> &[Segment] {
        &self.0
    }

    pub(crate) fn starts_with(&self, prefix: &Self) -> bool {
        self.0.starts_with(&prefix.0)
    }
}

impl fmt::Display for FieldPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_word = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "-_".contains(c));
        self.0.iter().enumerate().try_for_each(|(position, segment)| match segment {
            Segment::Index(index) => write!(f, "[{index}]"),
            Segment::Name(name) if !is_word(name) => write!(f, "[{}]", quoted(name)),
            Segment::Name(name) => write!(f, "{}{}", if position == 0 { "" } else { "." }, shortened(name)),
        })
    }
}

/// Shown on one line, with no control characters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub path: FieldPath,
    pub cause: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.path.0.is_empty() {
            write!(f, "{}: ", self.path)?;
        }
        f.write_str(&printable(&self.cause))
    }
}

/// Why a pod is invalid, on one line. Never empty.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", join_truncated(.0, "; "))]
pub struct Problems(pub Vec<Problem>);

pub(crate) fn join_truncated(items: &[impl fmt::Display], separator: &str) -> String {
    let more = (items.len() > MAX_SHOWN).then(|| format!("and {} more", items.len() - MAX_SHOWN));
    Vec::from_iter(items.iter().take(MAX_SHOWN).map(ToString::to_string).chain(more)).join(separator)
}

/// Escapes what could move a terminal's cursor, forge a log line or reorder the text around it.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_unsafe = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(is_unsafe) {
        return Cow::Borrowed(text);
    }
    text.chars().map(|c| if is_unsafe(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// A user's text for a message: in quotes, escaped, and cut if long.
pub(crate) fn quoted(text: &str) -> String {
    format!("{:?}", shortened(text))
}

fn shortened(text: &str) -> Cow<'_, str> {
    text.char_indices().nth(80).map_or(Cow::Borrowed(text), |(end, _)| Cow::Owned(format!("{}...", &text[..end])))
}

/// The candidate that `text` is most likely a misspelling of.
pub(crate) fn nearest<'a>(text: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let fold = |text: &str| shortened(text).to_lowercase().replace(['-', '_', ' '], "");
    let text = fold(text);
    let scored = candidates.into_iter().filter_map(|candidate| {
        let folded = fold(candidate);
        let distance = strsim::osa_distance(&text, &folded);
        let is_part = text.len().min(folded.len()) >= 3 && (folded.contains(&text) || text.starts_with(&folded));
        (distance <= (text.len() + 1) / 3 || is_part).then_some((distance, candidate))
    });
    scored.min_by_key(|(distance, _)| *distance).map(|(_, candidate)| candidate)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_problem_never_shows_a_control_character() {
        let path = FieldPath::of(&["spec"]).index(1).name("a\u{1b}[2J").name("b");
        let problem = Problem { path, cause: "x\ny\u{9b}\u{202e}".into() };
        assert_eq!(problem.to_string(), r#"spec[1]["a\u{1b}[2J"].b: x\ny\u{9b}\u{202e}"#);
    }

    #[test]
    fn only_a_likely_candidate_is_suggested() {
        let fields = ["image", "imagePullPolicy", "env", "volumeMounts"];
        assert_eq!(nearest("imgae", fields), Some("image"));
        assert_eq!(nearest("volume_mounts", fields), Some("volumeMounts"));
        assert_eq!(nearest("environment", fields), Some("env"));
        assert_eq!(nearest("colour", fields), None);
    }
}
