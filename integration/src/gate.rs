//! A relay in front of a registry, which can stall its downloads.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

#[derive(Default)]
struct State {
    shut: bool,
    stalled: usize,
}

/// It starts open. While it is shut, manifests pass, and a request for a blob gets no answer.
#[derive(Clone, Default)]
pub struct Gate(Arc<(Mutex<State>, Condvar)>);

impl Gate {
    /// Relays from the listener to `registry`, as this thread reaches it, for as long as the test binary runs.
    pub fn serve(&self, listener: TcpListener, registry: &str) {
        let (gate, registry) = (self.clone(), registry.to_owned());
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (gate, registry) = (gate.clone(), registry.clone());
                thread::spawn(move || gate.relay(&client, &TcpStream::connect(registry)?));
            }
        });
    }

    pub fn shut(&self) {
        self.0.0.lock().unwrap().shut = true;
    }

    pub fn open(&self) {
        self.0.0.lock().unwrap().shut = false;
        self.0.1.notify_all();
    }

    pub fn has_stalled_a_download(&self) -> bool {
        self.0.0.lock().unwrap().stalled > 0
    }

    fn relay(&self, mut client: &TcpStream, mut registry: &TcpStream) -> io::Result<()> {
        thread::scope(|scope| {
            scope.spawn(move || {
                _ = io::copy(&mut registry, &mut client);
                client.shutdown(Shutdown::Both)
            });
            let mut buffer = [0; 8192];
            while let Ok(length @ 1..) = client.read(&mut buffer) {
                if String::from_utf8_lossy(&buffer[..length]).contains("/blobs/") {
                    self.pass();
                }
                if registry.write_all(&buffer[..length]).is_err() {
                    break;
                }
            }
            registry.shutdown(Shutdown::Both)
        })
    }

    fn pass(&self) {
        let mut state = self.0.0.lock().unwrap();
        state.stalled += 1;
        self.0.1.wait_while(state, |state| state.shut).unwrap().stalled -= 1;
    }
}
