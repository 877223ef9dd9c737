//! Exec, attach and port forwarding: with kubectl, which reaches the kubelet over SPDY, and over its WebSockets.

use std::fs::{self, File};
use std::io::{Read, Write, pipe};
use std::net::{Shutdown, TcpStream};
use std::path::PathBuf;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use mesolet_daemon::tls;
use mesolet_integration::{
    ControlPlane, IMAGE, Machine, NODE_IP, NODE_NAME, Runtime, http, on_both_runtimes, wait_for,
};
use rustls::{ClientConnection, StreamOwned};
use serde_json::{Value, json};
use tungstenite::client::ClientRequestBuilder;
use tungstenite::{Message, WebSocket};

use super::client::{self, Client};

const SERVERS: &str = "echo page >/tmp/index.html; httpd -p 127.0.0.1:80 -h /tmp; exec nc -ll -p 7 -e cat";

/// Every byte value, and more than all the buffers on the way can hold.
fn payload() -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(1);
    std::iter::repeat_with(|| random.u8(..)).take(3 << 20).collect()
}

pub(super) fn check_kubectl(machine: &Machine, plane: &ControlPlane) {
    let once = json!({"name": "once", "stdin": true, "stdinOnce": true, "sh": "sed 's/^/got /'; echo closed >&2"});
    let containers = json!([{"sh": SERVERS}, once]);
    super::add(plane, "streams", json!({"restartPolicy": "Never", "containers": containers}));
    plane.wait_for_condition("pod/streams", "Ready");
    check_exec_and_cp(machine, plane);
    machine.check("port-forward carries data both ways, and reports a refused port", || port_forward(machine, plane));

    machine.check("attach passes the input and its end", || {
        let input = File::open(machine.write("lines", "one\ntwo\n")).unwrap();
        let attached =
            machine.output(plane.command(&["attach", "-qi", "streams", "-c", "once"]).stdin(input)).success();
        assert_eq!((attached.stdout.as_str(), attached.stderr.as_str()), ("got one\ngot two\n", "closed\n"));
    });

    machine.check("exec and run give a terminal with its size", || terminals(machine, plane));
    machine.check("debug sees its target's processes", || {
        let debug = ["debug", "-qi", "streams", "--image", IMAGE, "--target=main", "--profile=baseline", "--", "sh"];
        // It stays open, because the end of the input would detach.
        let (input, mut keyboard) = pipe().unwrap();
        keyboard.write_all(b"ps; exit\n").unwrap();
        let processes = machine.output(plane.command(&debug).stdin(input)).success();
        assert!(processes.stdout.contains("nc -ll"), "{processes}");
    });
}

fn check_exec_and_cp(machine: &Machine, plane: &ControlPlane) {
    let exec = |words: &[&str]| plane.command(&[&["exec", "-i", "streams", "-c", "main", "--"], words].concat());
    machine.check("exec returns both streams and the exit code", || {
        for websockets in ["true", "false"] {
            let mut command = exec(&["sh", "-c", "cat; echo out; echo err >&2; exit 42"]);
            let output = machine.output(command.env("KUBECTL_REMOTE_COMMAND_WEBSOCKETS", websockets)).expect_code(42);
            assert!(output.stdout == "out\n" && output.stderr.starts_with("err\n"), "{output}");
        }
    });
    machine.check("exec names a missing program", || {
        let missing = machine.output(exec(&["/absent"])).expect_code(1);
        assert!(missing.stderr.contains("/absent"), "{missing}");
    });

    machine.check("cp copies a large file both ways, and exec may leave its input unread", || {
        let original = machine.write("original", payload());
        plane.kubectl(&["cp", "-c", "main", original.to_str().unwrap(), "streams:/tmp/copy"]);
        plane.kubectl(&["cp", "-c", "main", "streams:/tmp/copy", "returned"]);
        assert!(fs::read(machine.dir().join("returned")).unwrap() == payload());
        machine.output(exec(&["true"]).stdin(File::open(original).unwrap())).success();
    });
}

fn port_forward(machine: &Machine, plane: &ControlPlane) {
    let ports = ["port-forward", "--address=127.0.0.1", "streams", "8080:80", "8007:7", "8009:9"];
    let forwarder = machine.spawn(plane.command(&ports));
    forwarder.wait_for_stdout(":8009");
    let mut echo = TcpStream::connect("127.0.0.1:8007").unwrap();
    for _ in 0..3 {
        assert_eq!(http::get("127.0.0.1:8080", "/").unwrap().text(), "page\n");
    }
    let mut returned = vec![0; payload().len()];
    std::thread::scope(|scope| {
        let mut writer = echo.try_clone().unwrap();
        scope.spawn(move || writer.write_all(&payload()).unwrap());
        echo.read_exact(&mut returned).unwrap();
    });
    assert!(returned == payload());
    echo.shutdown(Shutdown::Write).unwrap();
    assert_eq!(echo.read(&mut [0]).unwrap(), 0, "the end of the input reaches the pod, which then closes");

    let _refused = TcpStream::connect("127.0.0.1:8009").unwrap();
    forwarder.wait_for_stderr("error forwarding port 9 to pod streams");
}

/// `script` gives kubectl the terminal that it wants.
fn terminals(machine: &Machine, plane: &ControlPlane) {
    let overrides = json!({"spec": {"nodeName": NODE_NAME, "automountServiceAccountToken": false}});
    let run = format!("run -it shell --image={IMAGE} --restart=Never --overrides='{overrides}' -- sh");
    for verb in ["exec -it streams -c main -- sh", &run] {
        let (typed, mut keyboard) = pipe().unwrap();
        let mut script = machine.command("script");
        script.args(["-qec", &format!("stty rows 31 cols 101; kubectl {verb}"), "/dev/null"]);
        let shell = machine.spawn(script.env("KUBECONFIG", plane.kubeconfig()).stdin(typed));
        // What is typed before kubectl has connected may be lost.
        shell.wait_until("the size to arrive", || {
            keyboard.write_all(b"stty size\n").unwrap();
            shell.stdout().contains("31 101\r")
        });
        keyboard.write_all(b"printf '\\001\\002%s\\n' raw\n").unwrap();
        shell.wait_for_stdout("\x01\x02raw");
        keyboard.write_all(b"exit 5\n").unwrap();
        shell.wait().expect_code(5);
    }
}

struct Socket(WebSocket<StreamOwned<ClientConnection, TcpStream>>);

impl Socket {
    /// The error is the status of a refusal.
    fn open(identity: &(PathBuf, PathBuf), path: &str, protocol: &str) -> Result<Self, u16> {
        let (certificate, key) = identity.clone();
        let files = tls::Files { ca: Some(certificate.clone()), cert: Some(certificate), key: Some(key) };
        let mut config = files.client_config().unwrap();
        config.alpn_protocols.clear();
        let tls = ClientConnection::new(Arc::new(config), NODE_IP.try_into().unwrap()).unwrap();
        let tcp = TcpStream::connect((NODE_IP, 10250)).unwrap();
        tcp.set_read_timeout(Some(std::time::Duration::from_secs(90))).unwrap();
        let request = ClientRequestBuilder::new(format!("wss://{NODE_IP}:10250{path}").parse().unwrap());
        let request = if protocol.is_empty() { request } else { request.with_sub_protocol(protocol) };
        match tungstenite::client(request, StreamOwned::new(tls, tcp)) {
            Ok((socket, _)) => Ok(Self(socket)),
            Err(tungstenite::HandshakeError::Failure(tungstenite::Error::Http(refusal))) => {
                Err(refusal.status().into())
            }
            Err(error) => panic!("{error}"),
        }
    }

    fn send(&mut self, channel: u8, bytes: &[u8]) {
        self.0.send(Message::binary([&[channel], bytes].concat())).unwrap();
    }

    /// `None` once the kubelet has closed it.
    fn next(&mut self) -> Option<(usize, Vec<u8>)> {
        match self.0.read().unwrap() {
            Message::Binary(data) => Some((data[0].into(), data[1..].to_vec())),
            Message::Text(text) => Some(((text.as_bytes()[0] - b'0').into(), STANDARD.decode(&text[1..]).unwrap())),
            _ => None,
        }
    }

    /// Reads on until `channel` has carried `text`.
    fn expect(&mut self, channel: usize, text: &str) {
        let mut seen = String::new();
        while !seen.contains(text) {
            let (from, bytes) = self.next().unwrap_or_else(|| panic!("closed before {text:?}, after {seen:?}"));
            seen += &String::from_utf8_lossy(if from == channel { &bytes } else { &[] });
        }
    }

    /// All that is still to come on channels 1, 2 and 3.
    fn rest(mut self) -> [String; 3] {
        let mut texts = <[String; 3]>::default();
        while let Some((channel, bytes)) = self.next() {
            texts[channel - 1] += &String::from_utf8_lossy(&bytes);
        }
        texts
    }
}

on_both_runtimes!(streams_work_over_websockets);

fn start_standalone<'m>(machine: &'m Machine, flags: &[&str]) -> mesolet_integration::Kubelet<'m> {
    let tls = ["--client-ca-file=own.crt", "--tls-cert-file=own.crt", "--tls-private-key-file=own.key"];
    let kubelet = machine.start_kubelet(&[&tls, flags].concat());
    kubelet.add("p", json!({"containers": [{"sh": SERVERS}, {"name": "stuck", "image": "localhost:1/absent"}]}));
    kubelet.wait_for_status("p", "/containerStatuses/0/ready", true);
    kubelet
}

fn shell(script: &str, streams: &str) -> String {
    let script: String = script.bytes().map(|byte| format!("%{byte:02x}")).collect();
    format!("/exec/default/p-node1/main?command=sh&command=-c&command={script}&{streams}")
}

fn streams_work_over_websockets(machine: &Machine) {
    let identity = client::self_signed(machine, "own");
    let kubelet = start_standalone(machine, &[]);
    let open = |path: &str, protocol| Socket::open(&identity, path, protocol);
    let failing = shell("echo out; echo err >&2; exit 3", "output=1&error=1");
    machine.check("every protocol version gives the output and the exit code", || {
        for protocol in ["", "channel.k8s.io", "base64.channel.k8s.io", "v4.channel.k8s.io", "v4.base64.channel.k8s.io"]
        {
            let mut socket = open(&failing, protocol).unwrap();
            assert_eq!(socket.next(), Some((1, vec![])));
            let [stdout, stderr, status_text] = socket.rest();
            assert_eq!([stdout, stderr], ["out\n", "err\n"]);
            match serde_json::from_str::<Value>(&status_text) {
                Ok(status) => assert!(protocol.starts_with("v4") && status["details"]["causes"][0]["message"] == "3"),
                Err(_) => {
                    assert!(!protocol.starts_with("v4") && status_text.ends_with("exit code: 3"), "{status_text}")
                }
            }
        }
    });

    machine.check("v5 can close the input", || {
        let mut socket = open(&shell("wc -c", "input=1&output=1"), "v5.channel.k8s.io").unwrap();
        socket.send(0, &payload());
        socket.send(9, b"no such channel");
        socket.send(255, &[0]);
        let [count, _, status_text] = socket.rest();
        assert!(count == format!("{}\n", payload().len()) && status_text.contains("Success"), "{count} {status_text}");
    });

    machine.check("a terminal is raw, and can be resized", || {
        let script =
            "trap 'stty size' WINCH; stty raw; echo up; head -c1 | od -An -tx1; while :; do sleep 1 & wait; done";
        let mut socket = open(&shell(script, "input=1&output=1&error=1&tty=1"), "v4.channel.k8s.io").unwrap();
        socket.expect(1, "up");
        socket.send(0, b"\x10");
        socket.expect(1, " 10");
        for (width, height) in [(80, 24), (132, 50)] {
            socket.send(4, json!({"Width": width, "Height": height}).to_string().as_bytes());
            socket.expect(1, &format!("{height} {width}"));
        }
    });

    machine.check("ports are forwarded", || {
        let mut socket = open("/portForward/default/p-node1?port=7,9", "v4.channel.k8s.io").unwrap();
        let port_headers = [(0, vec![7, 0]), (1, vec![7, 0]), (2, vec![9, 0]), (3, vec![9, 0])];
        assert_eq!([(); 4].map(|()| socket.next().unwrap()), port_headers);
        socket.expect(3, "error forwarding port 9");
        socket.send(0, b"echo");
        socket.expect(0, "echo");
    });

    let uid = kubelet.pod("p").unwrap()["metadata"]["uid"].as_str().unwrap().to_owned();
    machine.check("a bad request is refused before the upgrade", || {
        for (path, status) in [
            ("/exec/default/p-node1/main?command=true", 400),
            ("/exec/default/p-node1/main?output=1", 400),
            ("/exec/default/absent/main?output=1&command=true", 404),
            ("/attach/default/p-node1/absent?output=1", 404),
            ("/attach/default/p-node1/other-uid/main?output=1", 404),
            ("/attach/default/p-node1/stuck?output=1", 500),
            ("/portForward/default/p-node1", 400),
            ("/portForward/default/p-node1?port=65536", 400),
        ] {
            assert_eq!(open(path, "v4.channel.k8s.io").err(), Some(status), "{path}");
        }
        assert_eq!(open(&failing, "v9.channel.k8s.io").err(), Some(403));
    });

    machine.check("exec needs an upgrade, and /run does not", || {
        let plain = Client::new(&identity.0, Some(&identity), None);
        assert_eq!(plain.get(&failing).0, 400);
        assert_eq!(
            plain.send("POST", &format!("/run/default/p-node1/{uid}/main?cmd=echo+a+$b")),
            (200, "a $b\n".into())
        );
        assert_eq!(
            plain.send("POST", "/run/default/p-node1/main?cmd=false"),
            (500, "command 'false' exited with 1: ".into())
        );
    });
}

#[test]
fn a_silent_connection_is_closed_with_the_reason_and_leaves_no_socket_behind() {
    let machine = Machine::start(Runtime::Docker);
    let identity = client::self_signed(&machine, "own");
    let kubelet = start_standalone(&machine, &["--streaming-connection-idle-timeout=1s"]);
    let sockets = || {
        let files = fs::read_dir(format!("/proc/{}/fd", kubelet.process().pid())).unwrap();
        files
            .flatten()
            .filter(|file| fs::read_link(file.path()).is_ok_and(|to| to.display().to_string().starts_with("socket:")))
            .count()
    };
    let before = sockets();
    let paths = [
        &shell("sleep 3600", "output=1"),
        "/attach/default/p-node1/main?output=1",
        "/portForward/default/p-node1?port=7",
    ];
    let [exec, attach, mut forward] = paths.map(|path| Socket::open(&identity, path, "v4.channel.k8s.io").unwrap());
    for socket in [exec, attach] {
        let [_, _, status_text] = socket.rest();
        assert!(status_text.contains("nothing was sent for 1s"), "{status_text}");
    }
    while forward.next().is_some() {}
    drop(forward);
    wait_for("the kubelet's sockets to close", || sockets() <= before);
}
