//! The module as its users meet it: in real nginx, between real clients and servers.

mod rig;
