//! Problems with their file and line.

use std::fmt;

use crate::problem::join_truncated;
use crate::{FieldPath, Problem, printable};

/// Shown as `file:line`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    /// A path, or what stands for one, such as a URL.
    pub file: String,
    pub line: Option<usize>,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.file))?;
        self.line.map_or(Ok(()), |line| write!(f, ":{line}"))
    }
}

/// Shown as `file:line: field.path: cause`, on one line and with no control characters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic {
    pub origin: Origin,
    /// Its path starts at the top of the object in the file.
    pub problem: Problem,
}

impl Diagnostic {
    /// About a whole file or object.
    pub fn new(origin: Origin, cause: impl Into<String>) -> Self {
        Self { origin, problem: Problem { path: FieldPath::default(), cause: cause.into() } }
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.origin, self.problem)
    }
}

/// Why manifests were refused, shown one to a line. Never empty.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", join_truncated(.0, "\n"))]
pub struct Errors(pub Vec<Diagnostic>);

impl Errors {
    pub(super) fn of_file(file: &str, line: Option<usize>, cause: impl Into<String>) -> Self {
        Self(vec![Diagnostic::new(Origin { file: file.to_owned(), line }, cause)])
    }
}
