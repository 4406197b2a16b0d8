//! A stateful backend with several replicas: each session stays on the one that has its state.

mod fleet;
mod load;
mod pins;
mod unknown_session;
