//! A TCP proxy on loopback that counts what passes, and holds back what it is told to. The benchmarks use it too.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

const FETCH: u8 = 1;
const LIST_OFFSETS: u8 = 2;

/// All that follows on the same connection waits too.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Hold {
    #[default]
    Nothing,
    All,
    /// From this text on.
    Requests(&'static str),
    Responses(&'static str),
    ResponsesTo(&'static str),
}

pub struct Proxy {
    pub address: String,
    pub state: Arc<ProxyState>,
}

#[derive(Default)]
pub struct ProxyState {
    hold: Mutex<Hold>,
    is_closed: AtomicBool,
    /// How many connections are being held.
    pub holding: AtomicU64,
    pub bytes: AtomicU64,
    /// Kafka's calls for offsets: those of the user's topics; and of all, how many are in flight and the most that were.
    pub end_calls: AtomicU64,
    in_flight: AtomicU64,
    pub most_in_flight: AtomicU64,
}

fn find(bytes: &[u8], text: &str) -> Option<usize> {
    bytes.windows(text.len()).position(|some| some == text.as_bytes())
}

/// One whole message of Kafka's, or else whatever has come.
fn next(from: &mut TcpStream, is_kafka: bool) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; if is_kafka { 4 } else { 1 << 16 }];
    if is_kafka {
        from.read_exact(&mut bytes)?;
        bytes.resize(4 + u32::from_be_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]) as usize, 0);
        return from.read_exact(&mut bytes[4..]).map(|()| bytes);
    }
    let count = from.read(&mut bytes)?;
    bytes.truncate(count);
    if count == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(bytes) }
}

impl ProxyState {
    /// `held_from` gives where the bytes are to be held.
    fn pass(&self, bytes: &[u8], to: &mut TcpStream, held_from: impl Fn(Hold) -> Option<usize>) -> io::Result<()> {
        let held_from = || match *self.hold.lock().unwrap() {
            Hold::All => Some(0),
            hold => held_from(hold),
        };
        let (now, later) = bytes.split_at(held_from().unwrap_or(bytes.len()));
        self.bytes.fetch_add(bytes.len() as u64, Relaxed);
        to.write_all(now)?;
        if !later.is_empty() {
            self.holding.fetch_add(1, Relaxed);
            while held_from().is_some() && !self.is_closed.load(Relaxed) {
                std::thread::sleep(Duration::from_millis(5));
            }
            self.holding.fetch_sub(1, Relaxed);
        }
        to.write_all(later)
    }

    /// With `hosts` it speaks Kafka, and puts the second in place of the first where the broker names itself.
    fn serve(&self, mut client: TcpStream, target: &str, hosts: Option<&(String, String)>) -> io::Result<()> {
        let mut server = TcpStream::connect(target)?;
        client.set_nodelay(true).and(server.set_nodelay(true))?;
        let (mut to_client, mut to_server) = (client.try_clone()?, server.try_clone()?);
        let ((calls, called), last_request) = (mpsc::channel(), Mutex::new(Vec::new()));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while let Ok(request) = next(&mut client, hosts.is_some()) {
                    if hosts.is_some() && calls.send(request[5]).is_ok() && request[5] == LIST_OFFSETS {
                        self.end_calls.fetch_add(find(&request, "__").is_none().into(), Relaxed);
                        self.most_in_flight.fetch_max(self.in_flight.fetch_add(1, Relaxed) + 1, Relaxed);
                    }
                    last_request
                        .lock()
                        .unwrap()
                        .extend(hosts.is_none().then_some(&request).into_iter().flatten().take(64));
                    let held_from = |hold| if let Hold::Requests(text) = hold { find(&request, text) } else { None };
                    if self.pass(&request, &mut to_server, held_from).is_err() {
                        break;
                    }
                }
                let _ = to_server.shutdown(Shutdown::Write);
            });
            while let Ok(mut response) = next(&mut server, hosts.is_some()) {
                let (call, request) = (called.try_recv().ok(), std::mem::take(&mut *last_request.lock().unwrap()));
                self.in_flight.fetch_sub((call == Some(LIST_OFFSETS)).into(), Relaxed);
                while let Some((broker, own)) = hosts.filter(|_| call != Some(FETCH))
                    && let Some(at) = find(&response, broker)
                {
                    response[at..at + own.len()].copy_from_slice(own.as_bytes());
                }
                let held_from = |hold| match hold {
                    Hold::Responses(text) => find(&response, text),
                    Hold::ResponsesTo(text) => find(&request, text).map(|_| 0),
                    _ => None,
                };
                if self.pass(&response, &mut to_client, held_from).is_err() {
                    break;
                }
            }
            to_client.shutdown(Shutdown::Both)
        })
    }
}

impl Proxy {
    pub fn to(target: &str) -> Self {
        Self::start(TcpListener::bind("127.0.0.1:0").unwrap(), target, None)
    }

    /// To a broker that stands alone. It has another host of the same length, and the same port.
    pub fn to_kafka(broker: &str) -> Self {
        let (host, port) = broker.split_once(':').unwrap();
        let hosts = std::iter::repeat_with(|| {
            format!("127.{}.{}.{}", fastrand::u8(1..), fastrand::u8(..), fastrand::u8(2..255))
        });
        let mut free = hosts.filter(|own| own.len() == host.len() && own != host);
        let (own, listener) =
            free.find_map(|own| TcpListener::bind(format!("{own}:{port}")).ok().map(|bound| (own, bound))).unwrap();
        Self::start(listener, broker, Some((host.into(), own)))
    }

    fn start(listener: TcpListener, target: &str, hosts: Option<(String, String)>) -> Self {
        let proxy = Self { address: listener.local_addr().unwrap().to_string(), state: Arc::default() };
        let (state, target) = (proxy.state.clone(), target.to_owned());
        std::thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !state.is_closed.load(Relaxed)) {
                let (state, target, hosts) = (state.clone(), target.clone(), hosts.clone());
                std::thread::spawn(move || state.serve(client, &target, hosts.as_ref()));
            }
        });
        proxy
    }

    pub fn hold(&self, hold: Hold) {
        *self.state.hold.lock().unwrap() = hold;
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.is_closed.store(true, Relaxed);
        let _ = TcpStream::connect(&self.address);
    }
}
