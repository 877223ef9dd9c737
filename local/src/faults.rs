//! Hooks that drop or delay a message or break a connection, served under `/faults` by master and agent alike.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

const MAX_RULES: usize = 256;

/// Who is at the other end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Peer {
    Scheduler,
    Operator,
    Agent,
    Master,
    Executor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Direction {
    To,
    From,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Effect {
    Drop,
    /// Until the rules are cleared, so that a test can wait for a condition and not for a duration.
    Hold,
    Disconnect,
    DelayMs(u64),
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    peer: Peer,
    direction: Direction,
    #[serde(rename = "type")]
    kind: Option<String>,
    action: Effect,
    times: Option<u64>,
    #[serde(default)]
    hits: u64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Disconnect {
    peer: Peer,
}

/// What is to become of one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    Deliver,
    Drop,
    Disconnect,
}

struct Table {
    rules: Vec<Rule>,
    cleared: CancellationToken,
    /// The peers that this process has, each with what breaks its present connections.
    peers: Vec<(Peer, CancellationToken)>,
}

#[derive(Clone)]
pub(crate) struct Faults(Arc<Mutex<Table>>);

type Refusal = (StatusCode, String);

impl Faults {
    pub(crate) fn new(peers: &[Peer]) -> Self {
        let peers = peers.iter().map(|peer| (*peer, CancellationToken::new())).collect();
        Self(Arc::new(Mutex::new(Table { rules: Vec::new(), cleared: CancellationToken::new(), peers })))
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Applies the first matching rule. A connection awaits this for each message in turn, so a delayed message
    /// holds back those behind it, as on a real one.
    pub(crate) async fn fate(&self, direction: Direction, peer: Peer, kind: &str) -> Fate {
        let (effect, cleared) = {
            let mut table = self.table();
            let Some(rule) = table.rules.iter_mut().find(|rule| {
                (rule.peer, rule.direction) == (peer, direction)
                    && rule.kind.as_deref().is_none_or(|wanted| wanted == kind)
                    && rule.times.is_none_or(|times| rule.hits < times)
            }) else {
                return Fate::Deliver;
            };
            rule.hits += 1;
            (rule.action, table.cleared.clone())
        };
        tracing::info!(?effect, ?direction, ?peer, kind, "injecting a fault");
        match effect {
            Effect::Drop => return Fate::Drop,
            Effect::Disconnect => return Fate::Disconnect,
            Effect::Hold => cleared.cancelled().await,
            Effect::DelayMs(delay) => _ = tokio::time::timeout(Duration::from_millis(delay), cleared.cancelled()).await,
        }
        Fate::Deliver
    }

    /// Fires when a connection to `peer` that opens now is to be broken.
    pub(crate) fn breaker(&self, peer: Peer) -> CancellationToken {
        self.table().peers.iter().find(|(known, _)| *known == peer).map(|(_, token)| token.clone()).unwrap_or_default()
    }

    /// Breaks every connection, now and from here on, and lets go of what is held.
    pub(crate) fn break_all(&self) {
        let table = self.table();
        table.peers.iter().for_each(|(_, breaker)| breaker.cancel());
        table.cleared.cancel();
    }

    pub(crate) fn routes(&self) -> Router {
        Router::new()
            .route("/faults", post(add).get(list).delete(clear))
            .route("/faults/disconnect", post(disconnect))
            .with_state(self.clone())
    }
}

impl Table {
    fn breaker_mut(&mut self, peer: Peer) -> Result<&mut CancellationToken, Refusal> {
        let known: Vec<_> = self.peers.iter().map(|(peer, _)| format!("{peer:?}").to_lowercase()).collect();
        let found = self.peers.iter_mut().find(|(known, _)| *known == peer).map(|(_, token)| token);
        found.ok_or_else(|| (StatusCode::BAD_REQUEST, format!("peer: here it must be one of {}", known.join(", "))))
    }
}

async fn add(State(faults): State<Faults>, Json(rule): Json<Rule>) -> Result<(), Refusal> {
    let mut table = faults.table();
    table.breaker_mut(rule.peer)?;
    if table.rules.len() == MAX_RULES {
        return Err((StatusCode::BAD_REQUEST, format!("there are {MAX_RULES} rules; DELETE /faults clears them")));
    }
    table.rules.push(rule);
    Ok(())
}

async fn list(State(faults): State<Faults>) -> Json<Vec<Rule>> {
    Json(faults.table().rules.clone())
}

async fn clear(State(faults): State<Faults>) {
    let mut table = faults.table();
    table.rules.clear();
    std::mem::take(&mut table.cleared).cancel();
}

async fn disconnect(State(faults): State<Faults>, Json(request): Json<Disconnect>) -> Result<(), Refusal> {
    std::mem::take(faults.table().breaker_mut(request.peer)?).cancel();
    Ok(())
}
