//! A scripted agent. It sends the events that a test chooses, including ones that a real master would reject.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;

use mesolet_integration::{Machine, wait_for};
use mesolet_proto::v1::TaskStatus;
use mesolet_proto::v1::executor::{Call, Event, call};
use mesolet_proto::{Encoding, recordio};
use serde_json::{Value, json};

pub(super) struct ScriptedAgent {
    listener: UnixListener,
    subscription: Option<UnixStream>,
}

impl ScriptedAgent {
    /// Gives `executor` the environment to connect to this agent, over a domain socket and with a token.
    pub(super) fn new(machine: &Machine, executor: &mut Command) -> Self {
        let sandbox = machine.write("runs/c-1/stdout", "").with_file_name("");
        let socket = machine.dir().join("agent.sock");
        let listener = UnixListener::bind(&socket).unwrap();
        listener.set_nonblocking(true).unwrap();
        executor.current_dir(&sandbox).env("MESOS_DIRECTORY", &sandbox).env("MESOS_DOMAIN_SOCKET", socket).envs([
            ("MESOS_FRAMEWORK_ID", "f"),
            ("MESOS_EXECUTOR_ID", "e"),
            ("MESOS_AGENT_ENDPOINT", "127.0.0.1:1"),
            ("MESOS_CHECKPOINT", "1"),
            ("MESOS_EXECUTOR_SHUTDOWN_GRACE_PERIOD", "10mins"),
            ("MESOS_EXECUTOR_AUTHENTICATION_TOKEN", "t0ken"),
        ]);
        Self { listener, subscription: None }
    }

    /// The next call of the executor API. Those of the operator API, which ask about a drain, get no answer.
    fn receive(&self) -> (Call, UnixStream) {
        let stream = wait_for("a call from the executor", || self.listener.accept().map(|(stream, _)| stream).ok());
        let mut reader = BufReader::new(&stream);
        let head: Vec<_> = (&mut reader).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        if !head.first().is_some_and(|line| line.contains("/api/v1/executor")) {
            drop(stream);
            return self.receive();
        }
        assert!(head.contains(&"authorization: Bearer t0ken".to_owned()), "{head:?}");
        let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap();
        let mut body = vec![0; length];
        reader.read_exact(&mut body).unwrap();
        (Encoding::Protobuf.decode(&body).unwrap(), stream)
    }

    /// Breaks the subscription, if there is one, and accepts the next.
    pub(super) fn subscribe(&mut self) -> call::Subscribe {
        self.subscription = None;
        let (call, mut stream) = self.receive();
        write!(stream, "HTTP/1.1 200 OK\r\ncontent-type: application/x-protobuf\r\nconnection: close\r\n\r\n").unwrap();
        self.subscription = Some(stream);
        let scalar = |name, value| json!({"name": name, "type": "SCALAR", "scalar": {"value": value}});
        self.send(json!({"type": "SUBSCRIBED", "subscribed": {
            "executor_info": {"executor_id": {"value": "e"}},
            "framework_info": {"user": "root", "name": "test", "capabilities": [{"type": "TASK_KILLING_STATE"}]},
            "agent_info": {"hostname": "node1", "resources": [scalar("cpus", 1), scalar("mem", 1024)]},
        }}));
        call.subscribe.unwrap()
    }

    pub(super) fn send(&mut self, event: Value) {
        let event: Event = Encoding::Json.decode(event.to_string().as_bytes()).unwrap();
        self.subscription.as_ref().unwrap().write_all(&recordio::encode(&Encoding::Protobuf.encode(&event))).unwrap();
    }

    /// The next call, which must be an update. It is answered with `code`, and not acknowledged.
    pub(super) fn update(&mut self, code: u16) -> TaskStatus {
        let (call, mut stream) = self.receive();
        write!(stream, "HTTP/1.1 {code} Scripted\r\ncontent-length: 0\r\nconnection: close\r\n\r\n").unwrap();
        call.update.unwrap().status
    }

    pub(super) fn acknowledge(&mut self, status: &TaskStatus) {
        let status = serde_json::to_value(status).unwrap();
        self.send(
            json!({"type": "ACKNOWLEDGED", "acknowledged": {"task_id": status["task_id"], "uuid": status["uuid"]}}),
        );
    }

    pub(super) fn acknowledged_update(&mut self) -> TaskStatus {
        let status = self.update(202);
        self.acknowledge(&status);
        status
    }
}
