//! What `nginx -t` refuses: each time with the directive, its line and what to do.

use mcp_router_tests::{Config, Nginx};

use super::curl::Certificate;
use super::{BASIC_AUTH, base};

const BACKEND: &str = "location = /_a { internal; proxy_pass http://127.0.0.1:3001/mcp; }";

/// Marks the line that the refusal must name. Its first word is the directive.
const HERE: &str = "# <-";

fn config(server: &str) -> Config {
    base().server("include site.conf;").file("site.conf", server)
}

/// A server whose router has each of `lines` on a line of its own.
fn router_with(lines: &[&str]) -> String {
    format!("{BACKEND}\nlocation = /mcp {{\nmcp_router team;\n{}\n}}\n", lines.join("\n"))
}

/// A server whose router has an identity, an import of `/_b`, and `in_router`. `/_b` has `in_backend`.
fn importing_b(in_router: &str, in_backend: &str) -> String {
    router_with(&["mcp_user guest;", in_router]) + &format!("location = /_b {{\n{in_backend}\n}}")
}

#[track_caller]
fn assert_refused(server: &str, advice: &str) {
    assert_refusal(&config(server), server, advice);
}

#[track_caller]
fn assert_refusal(config: &Config, file: &str, advice: &str) {
    let (index, line) =
        file.lines().enumerate().find(|(_, line)| line.ends_with(HERE)).expect("a marked line");
    let directive = line.split_whitespace().next().unwrap().trim_end_matches(';');
    let Err(output) = Nginx::check(config) else { panic!("nginx -t accepted:\n{file}") };

    let message = output.lines().find(|line| line.contains("[emerg]")).expect("a reason");
    assert!(message.contains(&format!("\"{directive}\"")), "no {directive} in {message}");
    assert!(message.ends_with(&format!("site.conf:{}", index + 1)), "not line {} in {message}", index + 1);
    assert!(message.contains(advice), "no {advice:?} in {message}");
}

#[test]
fn a_router_without_an_identity() {
    assert_refused(
        &format!("{BACKEND}\nlocation = /mcp {{\nmcp_router team; {HERE}\nmcp_import /_a; }}"),
        "add mcp_user",
    );
}

#[test]
fn an_identity_that_the_client_sends() {
    let values = [
        "$http_x_user",
        "$HTTP_X_USER",
        "team-${http_x_user}",
        "$cookie_user",
        "$arg_user",
        "$args",
        "$request_uri",
        "$uri",
        "$host",
        "$request_body",
        "$mcp_tool",
        "$1",
        "$proxy_add_x_forwarded_for",
    ];
    for value in values {
        assert_refused(&router_with(&[&format!("mcp_user {value}; {HERE}")]), "use a variable from");
    }
    assert_refused(
        &router_with(&[BASIC_AUTH, &format!("mcp_user $remote_user $http_x_user; {HERE}")]),
        "$http_x_user",
    );
}

#[test]
fn scopes_or_a_name_that_the_client_sends() {
    for directive in ["mcp_scopes", "mcp_username", "mcp_authorized_server"] {
        let claim = format!("{directive} $http_x_claim; {HERE}");
        assert_refused(&router_with(&["mcp_user guest;", &claim]), "whatever the client sends");
    }
}

#[test]
fn a_vend_token_that_is_an_unchecked_user_name() {
    let vend = format!("mcp_vend /_a token=$remote_user; {HERE}");

    assert_refused(&router_with(&["mcp_user guest;", &vend]), "auth_basic");
}

#[test]
fn remote_user_where_no_password_is_checked() {
    let unchecked = [
        String::new(),
        "auth_basic mcp;".into(),
        "auth_basic_user_file mcp.htpasswd;".into(),
        "auth_basic off; auth_basic_user_file mcp.htpasswd;".into(),
        "auth_basic $arg_realm; auth_basic_user_file mcp.htpasswd;".into(),
        format!("{BASIC_AUTH} satisfy any; allow 127.0.0.1;"),
        format!("{BASIC_AUTH} limit_except GET {{ auth_basic off; }}"),
        format!("limit_except POST {{ {BASIC_AUTH} }}"),
    ];
    for access in unchecked {
        assert_refused(&router_with(&[&access, &format!("mcp_user $remote_user; {HERE}")]), "auth_basic");
    }
}

#[test]
fn an_inherited_identity_that_one_router_leaves_unchecked() {
    let server =
        format!("{BASIC_AUTH}\nmcp_user $remote_user; {HERE}\n{}", router_with(&["auth_basic off;"]));

    assert_refused(&server, "auth_basic");
}

#[test]
fn a_certificate_that_nobody_verifies() {
    let certificate = Certificate::new("server");
    for verify in ["off", "optional_no_ca"] {
        let router = router_with(&[&format!("mcp_user $ssl_client_s_dn; {HERE}")]);
        let server = format!("{} ssl_verify_client {verify};\n{router}", certificate.directives());
        assert_refused(&server, "ssl_verify_client on");
    }
}

#[test]
fn a_backend_location_that_cannot_serve() {
    let proxy = "proxy_pass http://127.0.0.1:3002;";
    let cases = [
        (String::new(), "does not exist"),
        (format!("location /_ {{ internal; {proxy} }}"), "exactly that name"),
        (format!("location ~ /_b {{ internal; {proxy} }}"), "exactly that name"),
        (format!("location = /_b {{ {proxy} }}"), "is not \"internal\""),
        ("location = /_b { internal; return 200; }".into(), "no proxy_pass"),
        ("location = /_b { internal; fastcgi_pass 127.0.0.1:3002; }".into(), "no proxy_pass"),
    ];
    for (location, advice) in cases {
        for directive in ["mcp_tool search /_b;", "mcp_import /_b;"] {
            assert_refused(
                &(router_with(&["mcp_user guest;", &format!("{directive} {HERE}")]) + &location),
                advice,
            );
        }
    }
}

#[test]
fn a_backend_location_of_another_server() {
    let server = router_with(&["mcp_user guest;", &format!("mcp_import /_b; {HERE}")]);
    let other = "server { listen unix:{prefix}/other; location = /_b { internal; proxy_pass http://127.0.0.1:3002; } }";

    assert_refusal(&config(&server).http(other), &server, "add it to this server");
}

#[test]
fn a_name_that_is_given_twice() {
    let cases = [
        ("mcp_tool search /_a;", "mcp_tool search /_b original=find;", "\"search\" is given twice"),
        ("mcp_import /_a only=search;", "mcp_import /_b only=find,search;", "\"search\" is given twice"),
        ("mcp_import /_a;", "mcp_import /_a;", "only= or prefix="),
    ];
    for (first, second, advice) in cases {
        let server =
            importing_b(&format!("{first}\n{second} {HERE}"), "internal; proxy_pass http://127.0.0.1:3002;");
        assert_refused(&server, advice);
    }
}

#[test]
fn tools_outside_a_router() {
    for directive in ["mcp_tool search /_a;", "mcp_import /_a;"] {
        assert_refused(&format!("{BACKEND}\nlocation /mcp {{\n{directive} {HERE}\n}}"), "needs mcp_router");
    }
}

#[test]
fn a_router_in_a_location_that_something_else_answers() {
    let (router, proxy) = (format!("mcp_router team; {HERE}"), "proxy_pass http://127.0.0.1:3002;");
    for lines in [[&router, proxy], [proxy, &router], ["mcp_metrics;", &router]] {
        assert_refused(&format!("location /mcp {{ mcp_user guest;\n{}\n}}", lines.join("\n")), "answers");
    }
}

#[test]
fn a_vend_without_its_secret() {
    let server = router_with(&["mcp_user guest;", &format!("mcp_vend /_a secret_env=UNSET_SECRET; {HERE}")]);

    assert_refused(&server, "set UNSET_SECRET in nginx's environment");
}

#[test]
fn a_brokered_backend_without_a_vend() {
    let backend = "internal; proxy_pass http://127.0.0.1:3002; mcp_egress /b http://127.0.0.1:3002;";

    assert_refused(&importing_b(&format!("mcp_import /_b; {HERE}"), backend), "add mcp_vend");
}

#[test]
fn a_credential_over_unverified_tls() {
    let import = format!("mcp_import /_b; {HERE}");
    let cases = [
        (import.clone(), "proxy_set_header Authorization \"Bearer key\";".to_owned()),
        (import.clone(), "proxy_set_header X-Api-Key key;".into()),
        (import.clone(), "mcp_pass_header X-Tenant;".into()),
        (format!("mcp_session_header X-Tenant;\n{import}"), String::new()),
        ("mcp_vend /_a; mcp_import /_b;".into(), format!("mcp_egress /b https://127.0.0.1:3002; {HERE}")),
        (format!("mcp_vend /_b; {HERE}"), String::new()),
        (format!("mcp_session_store /_b; {HERE}"), String::new()),
    ];
    for (in_router, in_backend) in cases {
        let in_backend = format!("internal; proxy_pass https://127.0.0.1:3002;\n{in_backend}");
        assert_refused(&importing_b(&in_router, &in_backend), "add \"proxy_ssl_verify on\"");
    }
}

#[test]
fn an_argument_that_makes_no_sense() {
    let cases = [
        ("mcp_tool search;", "number of arguments"),
        ("mcp_tool search http://127.0.0.1:3001/mcp;", "starts with \"/\""),
        ("mcp_tool search /_a scope=read;", "expected original=, scopes=, description="),
        ("mcp_tool search /_a description=\"Two words\";", "quotes around the whole parameter"),
        ("mcp_tool search /_a scopes=;", "invalid value"),
        ("mcp_import /_a prefix=a_ prefix=b_;", "given twice"),
        ("mcp_import /_a prefix=$remote_user;", "can't have variables"),
        ("mcp_import /_a only=a,,b;", "invalid value"),
        ("mcp_user other;", "duplicate"),
        ("mcp_allow_origin *;", "scheme://host[:port]"),
        ("mcp_allow_origin https://app.test/page;", "scheme://host[:port]"),
        ("mcp_vend /_a issuer=/_a;", "go together"),
        ("mcp_listen yes;", "\"on\" or \"off\""),
        ("mcp_list_timeout soon;", "like 30s"),
        ("mcp_list_timeout 0;", "greater than zero"),
        ("mcp_max_message_size 1t;", "like 512k"),
        ("mcp_max_sessions -1;", "invalid number"),
        ("mcp_zone 8m;", "not allowed here"),
    ];
    for (directive, advice) in cases {
        assert_refused(&router_with(&["mcp_user guest;", &format!("{directive} {HERE}")]), advice);
    }
}

#[test]
fn a_zone_that_is_too_small() {
    let http = format!("mcp_zone 512k; {HERE}");

    assert_refusal(&base().http("include site.conf;").file("site.conf", http.as_str()), &http, "1m at least");
}
