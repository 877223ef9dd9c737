//! Subscriptions and their calls.

use std::time::Duration;

use futures::FutureExt;
use mesolet_proto::client::{ClientEvent, Error, ExecutorClient, MasterClient, SchedulerClient, Settings};
use mesolet_proto::v1::scheduler::{Call, Event, call, event};
use mesolet_proto::v1::{TaskStatus, executor, master};
use mesolet_proto::{Encoding, recordio};
use serde_json::json;
use tokio::join;

use crate::mock::{Mock, Subscription};

async fn subscribed(encoding: Encoding) -> (Mock, SchedulerClient, Subscription) {
    let mut master = Mock::start().await;
    let mut client =
        SchedulerClient::new(master.address.into(), &Settings { encoding, ..Settings::default() }).unwrap();
    let (first, stream) = subscribe(&mut master, &mut client, "s1").await;
    assert_eq!(first.framework_id, None);
    (master, client, stream)
}

async fn subscribe(master: &mut Mock, client: &mut SchedulerClient, stream_id: &'static str) -> (Call, Subscription) {
    let serve = async {
        let request = master.next().await;
        assert_eq!((request.path.as_str(), request.headers.get("mesos-stream-id")), ("/api/v1/scheduler", None));
        let (call, stream) = (request.call(), request.open(stream_id));
        let subscribed = json!({"framework_id": {"value": "f"}, "heartbeat_interval_seconds": 15});
        stream.send::<Event>(json!({"type": "SUBSCRIBED", "subscribed": subscribed}));
        (call, stream)
    };
    let (notice, served) = join!(next(client), serve);
    assert!(matches!(notice, ClientEvent::Event(Event { subscribed: Some(_), .. })), "{notice:?}");
    served
}

async fn next(client: &mut SchedulerClient) -> ClientEvent<Event, Call> {
    client.next(call::Subscribe::default).await
}

fn kill(task: impl ToString) -> call::Kill {
    call::Kill { task_id: task.to_string().into(), ..call::Kill::default() }
}

#[tokio::test]
async fn calls_go_in_order_on_one_connection_with_both_ids() {
    for encoding in [Encoding::Protobuf, Encoding::Json] {
        let (mut master, mut client, _stream) = subscribed(encoding).await;
        (0..20).for_each(|task| client.send(kill(task)));
        for task in 0..20 {
            let request = master.next().await;
            assert_eq!(request.call::<Call>(), Call { framework_id: Some("f".into()), ..kill(task).into() });
            assert_eq!((request.connection, request.headers["mesos-stream-id"].to_str().unwrap()), (1, "s1"));
            assert_eq!(client.flush().now_or_never(), None);
            request.answer(202, "");
        }
        assert!(client.flush().await);
    }
}

#[tokio::test]
async fn a_call_is_repeated_after_503_and_reported_after_400() {
    let (mut master, mut client, _stream) = subscribed(Encoding::Protobuf).await;
    ["a", "b", "c"].into_iter().for_each(|task| client.send(kill(task)));
    for (task, status) in [("a", 503), ("a", 503), ("a", 202), ("b", 400), ("c", 202)] {
        let request = master.next().await;
        assert_eq!(request.call::<Call>().kill, Some(kill(task)));
        request.answer(status, "bad\x1b[2Jcall");
    }
    let ClientEvent::Rejected { call, error } = next(&mut client).await else { panic!("no rejection") };
    assert_eq!(call.kill, Some(kill("b")));
    assert!(error.to_string().ends_with("answered 400 Bad Request: bad [2Jcall"), "{error}");
}

#[tokio::test]
async fn a_failed_call_is_not_repeated_and_the_framework_subscribes_again_under_its_id() {
    for answer in
        [None, Some((403, "")), Some((400, "The stream ID 's1' didn't match")), Some((307, "")), Some((500, ""))]
    {
        let (mut master, mut client, _stream) = subscribed(Encoding::Protobuf).await;
        client.send(kill("failed"));
        client.send(kill("queued"));
        match (master.next().await, answer) {
            (request, Some((status, body))) => request.answer(status, body),
            (request, None) => drop(request),
        }
        assert!(!client.flush().await);
        assert!(matches!(next(&mut client).await, ClientEvent::Disconnected(_)));
        client.send(kill("between"));

        let (again, _stream) = subscribe(&mut master, &mut client, "s2").await;
        assert_eq!(
            [again.framework_id, again.subscribe.unwrap().framework_info.id],
            [Some("f".into()), Some("f".into())]
        );
        client.send(kill("new"));
        let request = master.next().await;
        assert_eq!(request.call::<Call>().kill, Some(kill("new")));
        assert_eq!(request.headers["mesos-stream-id"], "s2");
    }
}

#[tokio::test]
async fn silence_ends_a_subscription_however_often_the_wait_is_cancelled() {
    let (_master, mut client, _stream) = subscribed(Encoding::Protobuf).await;
    tokio::time::pause();
    let mut seconds = 0;
    let notice = loop {
        match tokio::time::timeout(Duration::from_secs(10), next(&mut client)).await {
            Ok(notice) => break notice,
            Err(_) => seconds += 10,
        }
        assert!(seconds < 45, "three heartbeats were missed");
    };
    assert!(
        matches!(notice, ClientEvent::Disconnected(Error::Silent { .. })) && seconds == 40,
        "{notice:?} after {seconds}"
    );
}

#[tokio::test]
async fn heartbeats_and_events_from_a_newer_mesos_are_skipped() {
    let (_master, mut client, stream) = subscribed(Encoding::Protobuf).await;
    stream.send::<Event>(json!({"type": "HEARTBEAT"}));
    let status = TaskStatus { state: 99, ..TaskStatus::default() };
    for (kind, update) in [(99, None), (event::Type::Update.into(), Some(event::Update { status }))] {
        stream.send_raw(recordio::encode(&Encoding::Protobuf.encode(&Event {
            r#type: Some(kind),
            update,
            ..Event::default()
        })));
    }
    stream.send::<Event>(json!({"type": "ERROR", "error": {"message": "Framework has been removed"}}));
    drop(stream);
    assert!(matches!(next(&mut client).await, ClientEvent::Event(Event { error: Some(_), .. })));
    assert!(matches!(next(&mut client).await, ClientEvent::Disconnected(Error::Lost { .. })));
}

#[tokio::test]
async fn a_stream_that_is_not_mesos_ends_the_subscription() {
    for bytes in ["<html>", "999999999999\n", "2\n\x0a\x7f"] {
        let (_master, mut client, stream) = subscribed(Encoding::Protobuf).await;
        stream.send_raw(bytes);
        assert!(matches!(next(&mut client).await, ClientEvent::Disconnected(Error::Protocol { .. })), "{bytes}");
    }
}

#[tokio::test]
async fn an_update_made_while_the_executor_subscribes_is_not_lost() {
    use executor::call::{Subscribe, Update};
    let update = |task: &str| Update { status: TaskStatus { task_id: task.into(), ..TaskStatus::default() } };
    let mut agent = Mock::start().await;
    let mut client = ExecutorClient::new(agent.address.into(), "f".into(), "e".into(), &Settings::default()).unwrap();
    let (notice, ()) = join!(client.next(Subscribe::default), async { agent.next().await.answer(503, "recovering") });
    assert!(matches!(notice, ClientEvent::Disconnected(error) if !error.is_permanent()));

    client.send(update("listed"));
    let unacknowledged = || Subscribe { unacknowledged_updates: vec![update("listed")], ..Subscribe::default() };
    let request = tokio::select! {
        notice = client.next(unacknowledged) => panic!("{notice:?}"),
        request = agent.next() => request,
    };
    assert_eq!(
        (request.path.as_str(), request.call::<executor::Call>().subscribe),
        ("/api/v1/executor", Some(unacknowledged()))
    );
    client.send(update("later"));
    let _stream = request.open("");
    let call: executor::Call = tokio::select! {
        notice = client.next(|| panic!("a second attempt")) => panic!("{notice:?}"),
        request = agent.next() => request.call(),
    };
    assert_eq!(call, executor::Call { framework_id: "f".into(), executor_id: "e".into(), ..update("later").into() });
}

#[tokio::test]
async fn an_operator_subscribes_again_when_its_stream_ends() {
    let mut master = Mock::start().await;
    let mut events = MasterClient::new(master.address.into(), &Settings::default()).unwrap().subscribe();
    for _ in 0..2 {
        let (notice, ()) = join!(events.next(), async {
            let request = master.next().await;
            assert_eq!(request.call::<master::Call>().r#type(), master::call::Type::Subscribe);
            request.open("").send::<master::Event>(json!({"type": "SUBSCRIBED", "subscribed": {}}));
        });
        assert!(matches!(notice, ClientEvent::Event(_)), "{notice:?}");
        assert!(matches!(events.next().await, ClientEvent::Disconnected(_)));
    }
}
