//! The directives and their arguments. `docs/directives.md` is the reference.

#![forbid(unsafe_code)]

use std::cell::OnceCell;
use std::os::unix::ffi::OsStrExt;
use std::rc::Rc;

use mcp_router_core::catalog::{Import, Tool};
use mcp_router_core::config::Egress;
use mcp_router_core::host::Millis;
use mcp_router_core::{ServiceKey, headers};
use nginx_sys::{
    NGX_CONF_1MORE, NGX_CONF_2MORE, NGX_CONF_NOARGS, NGX_CONF_TAKE1, NGX_CONF_TAKE2, NGX_HTTP_LOC_CONF,
    NGX_HTTP_MAIN_CONF, NGX_HTTP_SRV_CONF, ngx_command_t,
};

use super::reader::{Reader, command, size, time};
use super::{LocationConf, RouterConf, StoreConf, VendConf};
use crate::{phases, zone};

const HTTP: u32 = NGX_HTTP_MAIN_CONF;
const LOCATION: u32 = NGX_HTTP_LOC_CONF;
const ANY: u32 = HTTP | NGX_HTTP_SRV_CONF | LOCATION;

/// A directive with one plain argument.
macro_rules! setting {
    ($name:literal, $field:ident, $parse:expr) => {
        command($name, ANY | NGX_CONF_TAKE1, |_, words, conf| set(&mut conf.$field, $parse(words[0])?))
    };
}

/// A directive with one value that says who the caller is.
macro_rules! claim {
    ($name:literal, $field:ident) => {
        command($name, ANY | NGX_CONF_TAKE1, |reader, words, conf| {
            let claim = reader.claim(words[0])?;
            set(&mut conf.$field, reader.placed(claim))
        })
    };
}

/// A directive whose arguments add up over its occurrences in one block.
macro_rules! list {
    ($name:literal, $field:ident, $parse:expr) => {
        command($name, ANY | NGX_CONF_1MORE, |_, words, conf| {
            words
                .iter()
                .try_for_each(|word| $parse(word).map(|item| conf.$field.get_or_insert_default().push(item)))
        })
    };
}

pub(crate) static mut COMMANDS: [ngx_command_t; 29] = [
    command(c"mcp_router", LOCATION | NGX_CONF_TAKE1, router),
    command(c"mcp_mappings", ANY | NGX_CONF_TAKE1, |reader, words, conf| {
        set(&mut conf.mappings, reader.path(literal(words[0])?))
    }),
    command(c"mcp_tool", LOCATION | NGX_CONF_2MORE, tool),
    command(c"mcp_import", LOCATION | NGX_CONF_1MORE, import),
    command(c"mcp_user", ANY | NGX_CONF_1MORE, user),
    claim!(c"mcp_username", username),
    claim!(c"mcp_scopes", scopes),
    claim!(c"mcp_authorized_server", authorized_server),
    list!(c"mcp_allow_origin", allowed_origins, origin),
    command(c"mcp_vend", ANY | NGX_CONF_1MORE, vend),
    command(c"mcp_egress", LOCATION | NGX_CONF_TAKE2, egress),
    setting!(c"mcp_egress_cache", egress_cache, time_or_off),
    list!(c"mcp_pass_header", pass_headers, header_name),
    list!(c"mcp_session_header", session_headers, header_name),
    command(c"mcp_zone", HTTP | NGX_CONF_TAKE1, zone),
    command(c"mcp_session_store", ANY | NGX_CONF_1MORE, session_store),
    setting!(c"mcp_session_timeout", session_timeout, |word| positive(time(word)?)),
    setting!(c"mcp_session_retries", session_retries, |word| number(word, 1000)),
    setting!(c"mcp_listen", listen, flag),
    setting!(c"mcp_offer_logging", offer_logging, flag),
    setting!(c"mcp_list_timeout", list_timeout, |word| positive(time(word)?)),
    setting!(c"mcp_list_cache", list_cache, time_or_off),
    setting!(c"mcp_subrequest_timeout", subrequest_timeout, |word| positive(time(word)?)),
    setting!(c"mcp_keepalive_timeout", keepalive_timeout, time),
    setting!(c"mcp_max_message_size", max_message_size, |word| positive(size(word)?)),
    setting!(c"mcp_max_sessions", max_sessions, |word| positive(number(word, usize::MAX)?)),
    setting!(c"mcp_max_streams", max_streams, |word| positive(number(word, 65_536)?)),
    command(c"mcp_metrics", LOCATION | NGX_CONF_NOARGS, metrics),
    ngx_command_t::empty(),
];

fn router(reader: &mut Reader, words: &[&str], conf: &mut LocationConf) -> Result<(), String> {
    set(
        &mut conf.router,
        Rc::new(RouterConf { id: reader.placed(literal(words[0])?.into()), built: OnceCell::new() }),
    )?;
    reader.take_location(phases::serve)
}

fn tool(reader: &mut Reader, words: &[&str], conf: &mut LocationConf) -> Result<(), String> {
    let name = literal(words[0])?;
    let [original, scopes, description] = parameters(&words[2..], ["original", "scopes", "description"])?;
    let tool = Tool {
        name: name.into(),
        original: literal(original.unwrap_or(name))?.into(),
        scopes: names(scopes)?.unwrap_or_default(),
        description: description.map(String::from),
        ..Tool::default()
    };
    conf.tools.push(reader.placed((tool, location(words[1])?)));
    Ok(())
}

fn import(reader: &mut Reader, words: &[&str], conf: &mut LocationConf) -> Result<(), String> {
    let [prefix, only, except, scopes] = parameters(&words[1..], ["prefix", "only", "except", "scopes"])?;
    let import = Import {
        prefix: prefix.map(literal).transpose()?.unwrap_or_default().into(),
        only: names(only)?,
        except: names(except)?.unwrap_or_default(),
        scopes: names(scopes)?.unwrap_or_default(),
        without_tools: false,
    };
    conf.imports.push(reader.placed((import, location(words[0])?)));
    Ok(())
}

fn user(reader: &mut Reader, words: &[&str], conf: &mut LocationConf) -> Result<(), String> {
    let claims = words.iter().map(|word| reader.claim(word)).collect::<Result<_, _>>()?;
    set(&mut conf.user, reader.placed(claims))
}

fn vend(reader: &mut Reader, words: &[&str], conf: &mut LocationConf) -> Result<(), String> {
    let [variable, token, issuer, upstream] =
        parameters(&words[1..], ["secret_env", "token", "issuer", "upstream"])?;
    if issuer.is_some() != upstream.is_some() || issuer.is_some() && token.is_none() {
        return Err("\"issuer\" and \"upstream\" go together, and need \"token\"".into());
    }
    let variable = variable.unwrap_or("SECRET_KEY");
    let secret = std::env::var_os(variable).filter(|secret| !secret.is_empty());
    let secret = secret
        .ok_or_else(|| format!("its signing secret is missing, so set {variable} in nginx's environment"))?;
    let vend = VendConf {
        location: location(words[0])?,
        key: ServiceKey::derive(secret.as_bytes()),
        token: token.map(|token| reader.claim(token)).transpose()?,
        issuer: issuer.map(location).transpose()?,
        upstream_variable: upstream.map(|name| reader.variable_index(name)).transpose()?,
    };
    set(&mut conf.vend, reader.placed(vend))
}

fn egress(reader: &mut Reader, words: &[&str], conf: &mut LocationConf) -> Result<(), String> {
    let (server_path, url) = (literal(words[0])?, literal(words[1])?);
    if !server_path.starts_with('/') {
        return Err(format!("the server path \"{server_path}\" must start with \"/\""));
    }
    if !matches!(url.split_once("://"), Some(("http" | "https", host)) if !host.is_empty()) {
        return Err(format!("\"{url}\" must be an http or https URL"));
    }
    set(
        &mut conf.egress,
        reader.placed(Egress { server_path: server_path.into(), upstream_url: url.into(), cache: None }),
    )
}

fn zone(reader: &mut Reader, words: &[&str], _: &mut LocationConf) -> Result<(), String> {
    let size = Some(size(words[0])?)
        .filter(|size| *size >= zone::MIN_SIZE)
        .ok_or("the zone is too small, it takes 1m at least")?;
    set(&mut reader.main().zone.size.replace(Some(size)), size)
}

fn session_store(reader: &mut Reader, words: &[&str], conf: &mut LocationConf) -> Result<(), String> {
    if words == ["off"] {
        return set(&mut conf.store, reader.placed(None));
    }
    let [refresh, valid] = parameters(&words[1..], ["refresh", "valid"])?;
    let store = StoreConf {
        location: location(words[0])?,
        refresh: time(refresh.unwrap_or("30s"))?,
        valid: time(valid.unwrap_or("5m"))?,
    };
    set(&mut conf.store, reader.placed(Some(store)))
}

fn metrics(reader: &mut Reader, _: &[&str], _: &mut LocationConf) -> Result<(), String> {
    reader.main().serves_metrics.set(true);
    reader.take_location(phases::serve_metrics)
}

fn set<T>(field: &mut Option<T>, value: T) -> Result<(), String> {
    field.replace(value).map_or(Ok(()), |_| Err("it is duplicate".into()))
}

/// The values of `name=value` words, in the order of `names`.
fn parameters<'a, const N: usize>(
    words: &[&'a str],
    names: [&str; N],
) -> Result<[Option<&'a str>; N], String> {
    let mut values = [None; N];
    for word in words {
        let known = word
            .split_once('=')
            .and_then(|(name, value)| Some((names.iter().position(|known| *known == name)?, value)));
        let (index, value) =
            known.ok_or_else(|| format!("invalid parameter \"{word}\", expected {}=", names.join("=, ")))?;
        // nginx reads a quote only at the start of a word.
        if value.starts_with(['"', '\'']) {
            return Err(format!(
                "put the quotes around the whole parameter, as in \"{}=two words\"",
                names[index]
            ));
        }
        if values[index].replace(value).is_some() {
            return Err(format!("the parameter \"{}\" is given twice", names[index]));
        }
    }
    Ok(values)
}

fn literal(word: &str) -> Result<&str, String> {
    let is_variable = word
        .split('$')
        .skip(1)
        .any(|rest| rest.starts_with(|first: char| first.is_ascii_alphabetic() || first == '{'));
    if word.is_empty() || word.contains(char::is_control) {
        Err(format!("invalid value {word:?}"))
    } else if is_variable {
        Err(format!("\"{word}\" can't have variables"))
    } else {
        Ok(word)
    }
}

fn location(word: &str) -> Result<String, String> {
    if literal(word)?.starts_with('/') {
        Ok(word.into())
    } else {
        Err(format!("\"{word}\" is not a location: name one that starts with \"/\" and has proxy_pass"))
    }
}

fn names(list: Option<&str>) -> Result<Option<Vec<String>>, String> {
    let name = |name: &str| literal(name.trim()).map(String::from);
    list.map(|list| list.split(',').map(name).collect()).transpose()
}

fn header_name(name: &str) -> Result<String, String> {
    headers::forwarding_objection(name)
        .map_or(Ok(name.to_ascii_lowercase()), |objection| Err(format!("\"{name}\" {objection}")))
}

fn origin(word: &str) -> Result<String, String> {
    let origin = literal(word)?.strip_suffix('/').unwrap_or(word);
    let host = origin.split_once("://").map(|(_, host)| host.strip_suffix(":*").unwrap_or(host));
    if host.is_none_or(|host| host.is_empty() || host.contains(['/', '*', ','])) {
        return Err(format!("invalid origin \"{word}\", expected scheme://host[:port]"));
    }
    // Browsers leave a default port out.
    let default_port = if origin.starts_with("https:") { ":443" } else { ":80" };
    Ok(origin.strip_suffix(default_port).unwrap_or(origin).into())
}

fn flag(word: &str) -> Result<bool, String> {
    match &*word.to_ascii_lowercase() {
        "on" => Ok(true),
        "off" => Ok(false),
        _ => Err(format!("invalid value \"{word}\", it must be \"on\" or \"off\"")),
    }
}

fn number(word: &str, most: usize) -> Result<usize, String> {
    let number: usize = word.parse().map_err(|_| format!("invalid number \"{word}\""))?;
    if number <= most { Ok(number) } else { Err(format!("{number} is too large, the most is {most}")) }
}

fn time_or_off(word: &str) -> Result<Millis, String> {
    if word == "off" { Ok(0) } else { time(word) }
}

fn positive<T: Default + PartialEq>(value: T) -> Result<T, String> {
    if value == T::default() { Err("the value must be greater than zero".into()) } else { Ok(value) }
}
