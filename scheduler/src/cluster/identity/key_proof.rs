//! Checks that a private key is on an agent: the process on its kubelet port must sign a TLS handshake with that key.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::{DigitallySignedStruct, Error, SignatureScheme};
use tokio::net::TcpStream;
use tokio::time::sleep;
use tokio_rustls::TlsConnector;

use super::denial::Denial;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The executor asks as soon as it can, which may be a moment before its kubelet listens.
const CONNECT_RETRIES: u32 = 25;
const CONNECT_RETRY_DELAY: Duration = Duration::from_millis(20);

/// The kubelet listens on one of `ports`. `key` is a `SubjectPublicKeyInfo`.
pub(super) async fn check_any(ip: IpAddr, ports: &[u16], key: &[u8]) -> Result<(), Denial> {
    let addresses = BTreeSet::from_iter(ports.iter().map(|port| SocketAddr::new(ip, *port)));
    let mut checks = FuturesUnordered::from_iter(addresses.into_iter().map(|address| check(address, key)));
    let mut denials = Vec::new();
    while let Some(result) = checks.next().await {
        let Err(denial) = result else { return Ok(()) };
        denials.push(denial.to_string());
    }
    // In a fixed order, since the executor logs a refusal, and the Node shows it, whenever its text changes.
    denials.sort();
    Err(Denial::KeyProof(denials.join("; and ")))
}

async fn check(kubelet: SocketAddr, key: &[u8]) -> Result<(), Denial> {
    let mut config = mesolet_daemon::tls::insecure();
    let algorithms = config.crypto_provider().signature_verification_algorithms;
    config.dangerous().set_certificate_verifier(Arc::new(KeyVerifier { key: key.to_vec().into(), algorithms }));
    config.resumption = Resumption::disabled();
    let handshake = async {
        let stream = connect(kubelet).await?;
        TlsConnector::from(Arc::new(config)).connect(ServerName::from(kubelet.ip()), stream).await
    };
    match tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
        Ok(_) => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::InvalidData => Err(Denial::KeyNotOnAgent(kubelet)),
        Err(error) => Err(Denial::KubeletUnreachable(kubelet, error)),
    }
}

async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    for _ in 0..CONNECT_RETRIES {
        match TcpStream::connect(address).await {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => sleep(CONNECT_RETRY_DELAY).await,
            result => return result,
        }
    }
    TcpStream::connect(address).await
}

/// Verifies only the handshake's signature. The certificate is ignored, since anyone can present any certificate.
#[derive(Debug)]
struct KeyVerifier {
    key: SubjectPublicKeyInfoDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for KeyVerifier {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(Error::General("a kubelet of mesolet's speaks TLS 1.3".to_owned()))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        _: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature_with_raw_key(message, &self.key, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, KeyPair, PublicKeyData};
    use rustls::ServerConfig;
    use rustls::pki_types::PrivatePkcs8KeyDer;
    use rustls::sign::{CertifiedKey, SingleCertAndKey};
    use tokio::net::TcpListener;
    use tokio_rustls::TlsAcceptor;

    use super::*;

    #[tokio::test]
    async fn presenting_a_certificate_without_its_key_fails_the_check() {
        let (held, shown) = (KeyPair::generate().unwrap(), KeyPair::generate().unwrap());
        let provider = mesolet_daemon::tls::insecure().crypto_provider().clone();
        let signer =
            provider.key_provider.load_private_key(PrivatePkcs8KeyDer::from(held.serialize_der()).into()).unwrap();
        let certificate = CertificateParams::default().self_signed(&shown).unwrap().der().clone();
        let resolver = Arc::new(SingleCertAndKey::from(CertifiedKey::new(vec![certificate], signer)));
        let config = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
        let acceptor = TlsAcceptor::from(Arc::new(config.with_no_client_auth().with_cert_resolver(resolver)));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        // The kubelet's other port refuses connections.
        let unused = tokio::net::TcpSocket::new_v4().unwrap();
        unused.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let address = listener.local_addr().unwrap();
        let ports = [unused.local_addr().unwrap().port(), address.port()];
        let ask = async |key: &KeyPair| {
            let key = key.subject_public_key_info();
            tokio::join!(check_any(address.ip(), &ports, &key), async {
                acceptor.accept(listener.accept().await.unwrap().0).await
            })
            .0
        };
        ask(&held).await.unwrap();
        assert!(ask(&shown).await.unwrap_err().to_string().contains("does not hold the key"));
    }
}
