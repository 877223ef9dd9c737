//! Expands `$(VAR)` in environment values, commands and sub-paths.

use super::error::SpecError;

/// Variables that refer to each other can double in length at each step. Linux passes no string this long to a program.
const MAX_BYTES: usize = 1 << 20;

/// `$$` becomes `$`. An unknown or unclosed reference is left unchanged.
pub(super) fn expand<'a>(text: &str, mut lookup: impl FnMut(&str) -> Option<&'a str>) -> Result<String, SpecError> {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once('$') {
        expanded.push_str(before);
        if let Some((name, after)) = after.strip_prefix('(').and_then(|inner| inner.split_once(')')) {
            match lookup(name) {
                Some(value) => expanded.push_str(value),
                None => expanded.extend(["$(", name, ")"]),
            }
            rest = after;
        } else {
            expanded.push('$');
            rest = after.strip_prefix('$').unwrap_or(after);
        }
        if expanded.len() > MAX_BYTES {
            return Err(SpecError::ExpansionTooLarge { limit: MAX_BYTES });
        }
    }
    Ok(expanded + rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_escapes_and_malformed_input_expand_as_upstream() {
        let lookup =
            |name: &str| [("A", "one"), ("EMPTY", ""), ("REF", "$(A)")].iter().find(|v| v.0 == name).map(|v| v.1);
        for (text, expanded) in [
            ("$(A)-$(LATER)", "one-$(LATER)"),
            ("$$(A) $$$(A) $$$$ $$", "$(A) $one $$ $"),
            ("$A ${A} $() $(A", "$A ${A} $() $(A"),
            ("[$(EMPTY)]$", "[]$"),
            ("$(REF) $(A$(A)) é$é", "$(A) $(A$(A)) é$é"),
        ] {
            assert_eq!(expand(text, lookup).unwrap(), expanded);
        }
    }

    #[test]
    fn a_value_cannot_grow_without_bound() {
        let long = "x".repeat(MAX_BYTES / 2 + 1);
        assert!(expand("$(A)$(A)", |_| Some(&long)).is_err());
    }
}
