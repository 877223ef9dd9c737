//! A TCP proxy in front of a registry, which can stall the download of blobs.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

#[derive(Default)]
struct State {
    paused: bool,
    stalled_requests: usize,
}

/// While it is paused, requests for manifests pass, and requests for blobs get no answer.
#[derive(Clone, Default)]
pub struct RegistryProxy {
    state: Arc<Mutex<State>>,
    resumed: Arc<Condvar>,
}

impl RegistryProxy {
    /// Forwards connections to `registry`, from the calling thread's network namespace, until the test process exits.
    pub fn serve(&self, listener: TcpListener, registry: &str) {
        let (proxy, registry) = (self.clone(), registry.to_owned());
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (proxy, registry) = (proxy.clone(), registry.clone());
                thread::spawn(move || proxy.forward(&client, &TcpStream::connect(registry)?));
            }
        });
    }

    pub fn pause(&self) {
        self.state.lock().unwrap().paused = true;
    }

    pub fn resume(&self) {
        self.state.lock().unwrap().paused = false;
        self.resumed.notify_all();
    }

    pub fn has_stalled_a_download(&self) -> bool {
        self.state.lock().unwrap().stalled_requests > 0
    }

    fn forward(&self, mut client: &TcpStream, mut registry: &TcpStream) -> io::Result<()> {
        thread::scope(|scope| {
            scope.spawn(move || {
                _ = io::copy(&mut registry, &mut client);
                client.shutdown(Shutdown::Both)
            });
            let mut buffer = [0; 8192];
            while let Ok(length @ 1..) = client.read(&mut buffer) {
                if String::from_utf8_lossy(&buffer[..length]).contains("/blobs/") {
                    self.wait_while_paused();
                }
                if registry.write_all(&buffer[..length]).is_err() {
                    break;
                }
            }
            registry.shutdown(Shutdown::Both)
        })
    }

    fn wait_while_paused(&self) {
        let mut state = self.state.lock().unwrap();
        state.stalled_requests += 1;
        self.resumed.wait_while(state, |state| state.paused).unwrap().stalled_requests -= 1;
    }
}
