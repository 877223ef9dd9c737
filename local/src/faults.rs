//! Hooks that drop or delay a message or break a connection, served under `/faults` by master and agent alike.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::extract::State;
use axum::routing::post;
use axum::{Json, Router};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::wire::{CallError, Result, invalid, require};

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
enum FaultAction {
    Drop,
    /// Delays the message until the rules are cleared, so that a test can wait for a condition and not for a duration.
    Hold,
    Disconnect,
    DelayMs(u64),
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct FaultRule {
    peer: Peer,
    direction: Direction,
    #[serde(rename = "type")]
    kind: Option<String>,
    action: FaultAction,
    times: Option<u64>,
    #[serde(default)]
    hits: u64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DisconnectRequest {
    peer: Peer,
}

/// What to do with one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Delivery {
    Deliver,
    Drop,
    Disconnect,
}

struct FaultTable {
    rules: Vec<FaultRule>,
    cleared: CancellationToken,
    /// The kinds of peer that this process has, each with the token that breaks its current connections.
    disconnect_tokens: Vec<(Peer, CancellationToken)>,
}

#[derive(Clone)]
pub(crate) struct Faults(Arc<Mutex<FaultTable>>);

impl Faults {
    pub(crate) fn new(peers: &[Peer]) -> Self {
        let disconnect_tokens = peers.iter().map(|peer| (*peer, CancellationToken::new())).collect();
        let table = FaultTable { rules: Vec::new(), cleared: CancellationToken::new(), disconnect_tokens };
        Self(Arc::new(Mutex::new(table)))
    }

    fn table(&self) -> MutexGuard<'_, FaultTable> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Applies the first matching rule. A connection awaits this for each message in turn, so a delayed message
    /// holds back those behind it, as on a real one.
    pub(crate) async fn apply_rules(&self, direction: Direction, peer: Peer, kind: &str) -> Delivery {
        let applies = |rule: &&mut FaultRule| {
            (rule.peer, rule.direction) == (peer, direction)
                && rule.kind.as_deref().is_none_or(|wanted| wanted == kind)
                && rule.times.is_none_or(|times| rule.hits < times)
        };
        let (action, cleared) = {
            let mut table = self.table();
            let Some(rule) = table.rules.iter_mut().find(applies) else { return Delivery::Deliver };
            rule.hits += 1;
            (rule.action, table.cleared.clone())
        };
        tracing::info!(?action, ?direction, ?peer, kind, "injecting a fault");
        match action {
            FaultAction::Drop => return Delivery::Drop,
            FaultAction::Disconnect => return Delivery::Disconnect,
            FaultAction::Hold => cleared.cancelled().await,
            FaultAction::DelayMs(ms) => _ = tokio::time::timeout(Duration::from_millis(ms), cleared.cancelled()).await,
        }
        Delivery::Deliver
    }

    /// Applies the rules to an incoming call. The error is the response to a call that must not be handled.
    pub(crate) async fn intercept(&self, peer: Peer, kind: &str) -> axum::response::Result<()> {
        // A 202 means only "received", so it can hide a dropped call. The other calls' responses cannot be faked.
        let is_one_way = peer != Peer::Operator && !matches!(kind, "SUBSCRIBE" | "UPDATE_FRAMEWORK");
        match self.apply_rules(Direction::From, peer, kind).await {
            Delivery::Deliver => Ok(()),
            Delivery::Drop if is_one_way => Err(StatusCode::ACCEPTED.into()),
            Delivery::Drop | Delivery::Disconnect => {
                Err(CallError(StatusCode::SERVICE_UNAVAILABLE, "A fault was injected".into()).into())
            }
        }
    }

    /// A new connection to `peer` must close when this token is cancelled.
    pub(crate) fn disconnect_token(&self, peer: Peer) -> CancellationToken {
        self.table().disconnect_token_mut(peer).cloned().unwrap_or_default()
    }

    /// Breaks every current and future connection, and releases the messages that are held.
    pub(crate) fn disconnect_all(&self) {
        let table = self.table();
        table.disconnect_tokens.iter().for_each(|(_, token)| token.cancel());
        table.cleared.cancel();
    }

    pub(crate) fn routes(&self) -> Router {
        let rules = post(add).get(list).delete(clear);
        Router::new().route("/faults", rules).route("/faults/disconnect", post(disconnect)).with_state(self.clone())
    }
}

impl FaultTable {
    fn disconnect_token_mut(&mut self, peer: Peer) -> Result<&mut CancellationToken> {
        let known: Vec<_> = self.disconnect_tokens.iter().map(|(peer, _)| format!("{peer:?}").to_lowercase()).collect();
        let found = self.disconnect_tokens.iter_mut().find(|(known, _)| *known == peer).map(|(_, token)| token);
        found.ok_or_else(|| invalid(format!("peer: here it must be one of {}", known.join(", "))))
    }
}

async fn add(State(faults): State<Faults>, Json(rule): Json<FaultRule>) -> Result {
    let mut table = faults.table();
    table.disconnect_token_mut(rule.peer)?;
    require(table.rules.len() < MAX_RULES, format_args!("there are {MAX_RULES} rules; DELETE /faults clears them"))?;
    table.rules.push(rule);
    Ok(())
}

async fn list(State(faults): State<Faults>) -> Json<Vec<FaultRule>> {
    Json(faults.table().rules.clone())
}

async fn clear(State(faults): State<Faults>) {
    let mut table = faults.table();
    table.rules.clear();
    std::mem::take(&mut table.cleared).cancel();
}

async fn disconnect(State(faults): State<Faults>, Json(request): Json<DisconnectRequest>) -> Result {
    std::mem::take(faults.table().disconnect_token_mut(request.peer)?).cancel();
    Ok(())
}
