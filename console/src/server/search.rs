//! One page of the pods or agents, so that a browser's work does not grow with the cluster.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::report::{AgentReport, PodReport, Shares, count_by_key};

const DEFAULT_LIMIT: usize = 50;
const MAX_LIMIT: usize = 1000;
const MAX_WORDS: usize = 16;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Search {
    /// Words, each of which must be in some field, in any case. `node:NAME` must be the node's whole name.
    q: String,
    /// Only the rows of this group.
    group: String,
    /// A column, with `-` before it for descending order.
    sort: String,
    offset: usize,
    limit: Option<usize>,
}

#[derive(Debug, Serialize)]
pub(super) struct Page<'a, R> {
    /// How many rows of each group match the words.
    groups: BTreeMap<String, usize>,
    matched: usize,
    /// If the requested offset is past the end, the last page's.
    offset: usize,
    rows: Vec<&'a R>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("there is no column {0:?} to sort by")]
pub(super) struct UnknownColumn(String);

type Order<R> = fn(&R, &R) -> Ordering;

pub(super) trait Row {
    fn node(&self) -> &str;
    /// The texts that a search looks in.
    fn fields(&self) -> Vec<String>;
    fn order(column: &str) -> Option<Order<Self>>;
}

impl Search {
    /// Rows that are equal in the column keep their order.
    pub(super) fn run<'a, R: Row>(
        &self,
        rows: impl IntoIterator<Item = &'a R>,
        group_of: impl Fn(&R) -> String,
    ) -> Result<Page<'a, R>, UnknownColumn> {
        let query = self.q.to_lowercase();
        let words = Vec::from_iter(query.split_whitespace().take(MAX_WORDS));
        let has_words = |row: &&R| {
            let text = row.fields().join("\n").to_lowercase();
            let has = |word: &str| word.strip_prefix("node:").map_or(text.contains(word), |node| node == row.node());
            words.iter().all(|word| has(word))
        };
        let mut rows = Vec::from_iter(rows.into_iter().filter(|row| words.is_empty() || has_words(row)));
        let groups = count_by_key(rows.iter().map(|row| group_of(row)));
        rows.retain(|row| self.group.is_empty() || group_of(row) == self.group);
        if !self.sort.is_empty() {
            let column = self.sort.strip_prefix('-').unwrap_or(&self.sort);
            let order = R::order(column).ok_or_else(|| UnknownColumn(column.to_owned()))?;
            rows.sort_by(|a, b| if self.sort.starts_with('-') { order(b, a) } else { order(a, b) });
        }
        let (matched, limit) = (rows.len(), self.limit.unwrap_or(DEFAULT_LIMIT).clamp(1, MAX_LIMIT));
        let offset = if self.offset < matched { self.offset } else { matched.saturating_sub(1) / limit * limit };
        Ok(Page { groups, matched, offset, rows: rows.into_iter().skip(offset).take(limit).collect() })
    }
}

impl Row for PodReport {
    fn node(&self) -> &str {
        self.task.as_ref().map_or("", |task| &task.node)
    }

    fn fields(&self) -> Vec<String> {
        let (diagnosis, task) = (&self.diagnosis, self.task.as_ref());
        let fields =
            [self.name.to_string(), diagnosis.state.to_string(), diagnosis.cause.clone(), self.node().to_owned()];
        // A healthy pod's message only repeats the other fields.
        let message = diagnosis.state.needs_attention().then(|| diagnosis.message.clone());
        let ip = task.and_then(|task| task.ip).map(|ip| ip.to_string());
        fields.into_iter().chain(message).chain(ip).chain(task.map(|task| task.id.clone())).collect()
    }

    fn order(column: &str) -> Option<Order<Self>> {
        Some(match column {
            "name" => |a, b| a.name.cmp(&b.name),
            "state" => |a, b| a.diagnosis.state.cmp(&b.diagnosis.state),
            "cause" => |a, b| a.diagnosis.cause.cmp(&b.diagnosis.cause),
            "node" => |a, b| a.node().cmp(b.node()),
            "restarts" => |a, b| a.restarts.cmp(&b.restarts),
            "age" => |a, b| b.since.cmp(&a.since),
            "asks" => |a, b| a.cpus.total_cmp(&b.cpus).then(a.mem.total_cmp(&b.mem)),
            "start" => |a, b| a.start.total().total_cmp(&b.start.total()),
            _ => return None,
        })
    }
}

impl Row for AgentReport {
    fn node(&self) -> &str {
        &self.node
    }

    fn fields(&self) -> Vec<String> {
        let fields = [self.node.clone(), self.id.clone(), self.state.to_string()];
        fields.into_iter().chain(self.executor_version.clone()).collect()
    }

    fn order(column: &str) -> Option<Order<Self>> {
        fn used(shares: Shares) -> f64 {
            (shares.mesolet + shares.others) / shares.total.max(f64::MIN_POSITIVE)
        }
        Some(match column {
            "name" => |a, b| a.node.cmp(&b.node),
            "state" => |a, b| a.state.cmp(&b.state),
            "pods" => |a, b| a.pods.cmp(&b.pods),
            "executor" => |a, b| a.executor_version.cmp(&b.executor_version),
            "cpus" => |a, b| used(a.resources.cpus).total_cmp(&used(b.resources.cpus)),
            "mem" => |a, b| used(a.resources.mem).total_cmp(&used(b.resources.mem)),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::report::AgentState;

    fn find(search: Value) -> Result<(Vec<usize>, usize, usize), UnknownColumn> {
        let agents = Vec::from_iter((0..12).map(|number| AgentReport {
            id: format!("S{number}"),
            node: format!("node-{number}"),
            state: if number % 4 == 0 { AgentState::Draining } else { AgentState::Active },
            pods: number,
            executor: None,
            executor_version: None,
            not_ready: None,
            resources: <_>::default(),
        }));
        let page = from_value::<Search>(search).unwrap().run(&agents, |agent| agent.state.to_string())?;
        Ok((page.rows.iter().map(|agent| agent.pods).collect(), page.matched, page.groups.values().sum()))
    }

    #[test]
    fn words_and_a_group_narrow_and_the_other_groups_stay_counted() {
        assert_eq!(find(json!({"q": "NODE-1 active"})), Ok((vec![1, 10, 11], 3, 3)));
        assert_eq!(find(json!({"q": "node:node-1"})), Ok((vec![1], 1, 1)));
        assert_eq!(find(json!({"group": "draining", "sort": "-pods"})), Ok((vec![8, 4, 0], 3, 12)));
        assert_eq!(find(json!({"q": "absent"})), Ok((vec![], 0, 0)));
    }

    #[test]
    fn an_offset_or_limit_out_of_range_is_clamped() {
        assert_eq!(find(json!({"offset": usize::MAX, "limit": 5})).unwrap().0, [10, 11]);
        assert_eq!(find(json!({"limit": 0})).unwrap().0, [0]);
    }

    #[test]
    fn an_unknown_column_is_named() {
        assert!(find(json!({"sort": "colour"})).unwrap_err().to_string().contains("\"colour\""));
    }
}
