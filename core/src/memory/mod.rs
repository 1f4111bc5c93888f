//! The memory that connections use: windows, an endpoint's pool, and the account of who holds it.

mod account;
mod admission;
mod direct;
mod holdings;
mod payload;
mod remote;
mod transfer;
mod warming;
mod window;

pub(crate) use account::{Account, Charged, PoolId, Spare, Tab};
pub(crate) use admission::{Claim, LEAST_CHARGE, Shortage, Source, Urgency};
pub use direct::Direct;
pub(crate) use holdings::{Holding, Holdings, Receipt, Totals};
pub use payload::Payload;
pub(crate) use payload::{Residence, sealed::Sealed};
pub use remote::RemoteWindow;
pub use transfer::Piece;
pub(crate) use transfer::{Direction, Transfer};
pub use window::Window;
pub(crate) use window::{CPU_ATOMICS, WindowWatch, check_range, check_word, compare_swap};
