//! Turns the version and features of the nginx that the module is built for into `cfg` flags.

use std::env;

fn main() {
    // nginx-sys exports these, and Cargo runs this script again when they change.
    let known = env::var("DEP_NGINX_FEATURES_CHECK").unwrap_or_else(|_| "any()".into());
    println!("cargo::rustc-check-cfg=cfg(ngx_feature, values({known}))");
    for feature in env::var("DEP_NGINX_FEATURES").unwrap_or_default().split(',') {
        println!("cargo::rustc-cfg=ngx_feature={:?}", feature.trim());
    }

    // From 1.27.3, `server ... resolve` changes an upstream's peers while nginx runs.
    println!("cargo::rustc-check-cfg=cfg(ngx_upstream_resolve)");
    if env::var("DEP_NGINX_VERSION_NUMBER")
        .is_ok_and(|number| number.parse().is_ok_and(|number: u32| number >= 1_027_003))
    {
        println!("cargo::rustc-cfg=ngx_upstream_resolve");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
