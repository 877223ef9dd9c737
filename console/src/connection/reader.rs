//! Reads from the API server, with errors that name what was read.

use std::fmt::Debug;
use std::time::Duration;

use k8s_openapi::NamespaceResourceScope;
use kube::api::ListParams;
use kube::{Api, Client, Resource};
use mesolet_kubeapi::explain;
use mesolet_pod::printable;
use serde::de::DeserializeOwned;

const TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {what} from the API server: {}", printable(cause))]
    Unreadable { what: String, cause: String },
    #[error("there is no {kind} {name}{hint}")]
    NotFound { kind: &'static str, name: String, hint: &'static str },
    #[error("{} has no port {port}{}", printable(name), printable(others))]
    NoSuchPort { name: String, port: String, others: String },
    #[error("the Service {0} is only another name for {name}; give that host's address", name = printable(.1))]
    ExternalName(String, String),
}

pub(super) trait Object: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug {}

impl<K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug> Object for K {}

pub(super) struct Reader(pub(super) Client);

impl Reader {
    pub(super) fn within<K: Object<Scope = NamespaceResourceScope>>(&self, namespace: &str) -> Api<K> {
        Api::namespaced(self.0.clone(), namespace)
    }

    pub(super) fn all<K: Object>(&self) -> Api<K> {
        Api::all(self.0.clone())
    }
}

pub(super) async fn get<K: Object>(api: Api<K>, name: &str) -> Result<Option<K>, Error> {
    read::<K, _>(api.get_opt(name)).await
}

pub(super) async fn list<K: Object>(api: Api<K>, selectors: ListParams) -> Result<Vec<K>, Error> {
    Ok(read::<K, _>(api.list(&selectors)).await?.items)
}

async fn read<K: Object, T>(call: impl Future<Output = kube::Result<T>>) -> Result<T, Error> {
    let cause = match tokio::time::timeout(TIMEOUT, call).await {
        Ok(Ok(answer)) => return Ok(answer),
        Ok(Err(error)) => explain(&error),
        Err(_) => "no answer".to_owned(),
    };
    Err(Error::Unreadable { what: K::plural(&()).into_owned(), cause })
}
