//! The executor served as a scheduler serves it, for whoever wants to try that out.

use mesolet_contract::Program;
use mesolet_proto::v1::MasterInfo;

use super::supply::{Supplier, Supply};
use crate::Error;

/// It serves until it is dropped.
pub struct Serving(Supplier);

impl Serving {
    pub async fn start(supply: Supply) -> Result<Self, Error> {
        Supplier::new(supply).await.map(Self)
    }

    /// What an agent of this master is to run.
    pub fn program(&mut self, master: Option<&MasterInfo>) -> Result<Program, Error> {
        self.0.program(master)
    }
}
