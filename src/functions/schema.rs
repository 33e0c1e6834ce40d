//! A tool's JSON schema: its limits, and the form in which a grammar can enforce it.

use std::collections::HashMap;

use regex_syntax::ast::ErrorKind;
use regex_syntax::ast::parse::Parser;
use serde_json::{Value, json};

/// The most that a schema's `allOf`, `anyOf` and `oneOf` may multiply out to.
const MAX_ALTERNATIVES: usize = 500;
/// The most JSON values that a schema may have once each `$ref` is written out, as the compiler may do.
const MAX_VALUES: usize = 50_000;
/// The most small grammars that are compiled to find what is wrong with a schema.
const MAX_TRIALS: usize = 96;
/// Taking lookarounds out of a pattern takes time with the square of its length.
const MAX_REWRITTEN_BYTES: usize = 1024;
const BOUNDS: [&str; 4] = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"];

/// Compiles as much of a schema as can be enforced. An error names the field at fault, if there is one.
pub fn enforce<T>(parameters: &Value, compile: impl Fn(&Value) -> Result<T, String>) -> Result<T, String> {
    if written_out(parameters, parameters, &mut HashMap::new())? > MAX_VALUES {
        return Err(format!("with each $ref written out it has more than {MAX_VALUES} values"));
    } else if alternatives(parameters, parameters, &mut HashMap::new()) > MAX_ALTERNATIVES {
        return Err(format!("its allOf, anyOf and oneOf multiply out to more than {MAX_ALTERNATIVES} cases"));
    }
    let mut schema = strict(parameters);
    if let Ok(compiled) = compile(&schema) {
        return Ok(compiled);
    }
    // Types' own patterns and bounds are often more than a grammar can hold, and they repeat.
    let mut tried = HashMap::new();
    let mut fails = |field: &Value| {
        let alone = strict(&json!({"properties": {"x": field}, "required": ["x"]}));
        let has_room = tried.len() < MAX_TRIALS;
        *tried.entry(field.to_string()).or_insert_with(|| has_room && compile(&alone).is_err())
    };
    visit(&mut schema, "", &mut |field, path| {
        loosen(field, &mut fails)
            .map_err(|cause| format!("the pattern of {path:.80} is no regular expression: {cause}"))
    })?;
    compile(&schema).map_err(|cause| {
        let blame = &mut |field: &mut Value, path: &str| {
            let is_whole = !path.is_empty() && !field.to_string().contains("\"$ref\":");
            if is_whole && fails(field) { Err(format!("at {path:.80}, {cause}")) } else { Ok(()) }
        };
        visit(&mut schema, "", blame).err().unwrap_or(cause)
    })
}

/// Calls `act` for each schema within this one and then for itself, each with the path of its field.
fn visit(
    schema: &mut Value,
    path: &str,
    act: &mut impl FnMut(&mut Value, &str) -> Result<(), String>,
) -> Result<(), String> {
    for (keyword, value) in schema.as_object_mut().into_iter().flatten() {
        match (keyword.as_str(), value) {
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
                for (name, part) in named {
                    visit(part, format!("{path}.{name}").trim_start_matches('.'), act)?;
                }
            }
            ("allOf" | "anyOf" | "oneOf" | "prefixItems" | "items", Value::Array(parts)) => {
                parts.iter_mut().try_for_each(|part| visit(part, path, act))?
            }
            ("items" | "additionalProperties", part) => visit(part, path, act)?,
            _ => {}
        }
    }
    act(schema, path)
}

/// Takes out of one field what `fails` to compile even alone.
fn loosen(field: &mut Value, fails: &mut impl FnMut(&Value) -> bool) -> Result<(), ErrorKind> {
    let Some(keywords) = field.as_object_mut() else { return Ok(()) };
    let kind = if keywords.get("type").is_some_and(|kind| kind == "integer") { "integer" } else { "number" };
    keywords.retain(|key, bound| {
        !(BOUNDS.contains(&key.as_str()) && bound.is_number() && fails(&json!({"type": kind, key: bound})))
    });
    if let Some(pattern) = keywords.get("pattern").and_then(Value::as_str) {
        match without_lookarounds(pattern)?.filter(|own| !fails(&json!({"type": "string", "pattern": own}))) {
            Some(plain) => keywords["pattern"] = plain.into(),
            None => drop(keywords.shift_remove("pattern")),
        }
    }
    Ok(())
}

/// A pattern that matches all that this one does, and perhaps more. `None` if that would have to be any text.
fn without_lookarounds(pattern: &str) -> Result<Option<String>, ErrorKind> {
    let (mut pattern, mut starts) = (pattern.to_owned(), Vec::new());
    while let Err(error) = Parser::new().parse(&pattern) {
        let span = error.span().start.offset..error.span().end.offset;
        match error.kind() {
            ErrorKind::UnsupportedLookAround if pattern.len() <= MAX_REWRITTEN_BYTES => {
                starts.push(span.start);
                pattern.replace_range(span, "(?:");
            }
            kind @ (ErrorKind::GroupUnclosed | ErrorKind::GroupUnopened) => return Err(kind.clone()),
            // JavaScript's syntax has much that this parser's lacks.
            _ => return Ok(None),
        }
    }
    for start in starts.into_iter().rev() {
        let mut ends = pattern[start..].match_indices(')').map(|(at, _)| start + at + 1);
        let Some(end) = ends.find(|end| Parser::new().parse(&pattern[start..*end]).is_ok()) else { return Ok(None) };
        pattern.replace_range(start..end, "(?:)");
    }
    Ok(Some(pattern))
}

/// How many values a schema has with its references replaced. It refuses any that could lead elsewhere than they seem to.
fn written_out<'a>(schema: &'a Value, root: &'a Value, known: &mut HashMap<&'a str, usize>) -> Result<usize, String> {
    if !std::ptr::eq(schema, root) && (schema["$id"].is_string() || schema["$schema"].is_string()) {
        return Err("only its root may have an $id or a $schema".into());
    }
    let mut count = 1_usize;
    if let Some(uri) = schema["$ref"].as_str() {
        if !known.contains_key(uri) {
            let target = uri.strip_prefix('#').filter(|_| !uri.contains('%')).and_then(|pointer| root.pointer(pointer));
            let target = target.ok_or_else(|| format!("the $ref {uri:.80} is no plain JSON pointer into it"))?;
            known.insert(uri, 1);
            let size = written_out(target, root, known)?;
            known.insert(uri, size);
        }
        count = known[uri];
    }
    let fields = schema.as_object().into_iter().flat_map(|fields| fields.values());
    for part in fields.chain(schema.as_array().into_iter().flatten()) {
        count = count.saturating_add(written_out(part, root, known)?);
    }
    Ok(count)
}

/// The most cases that any part of a schema has once its combinations are multiplied out. The compiler does that
/// with no bound on its memory.
fn alternatives<'a>(schema: &'a Value, root: &'a Value, known: &mut HashMap<&'a str, usize>) -> usize {
    let (mut nested, mut combined) = (1, 1_usize);
    for (key, value) in schema.as_object().into_iter().flatten() {
        let parts = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter();
        let factor = match (key.as_str(), value.as_str()) {
            ("$ref", Some(uri)) if known.contains_key(uri) => known[uri],
            ("$ref", Some(uri)) => {
                // A schema that refers to itself adds nothing to itself.
                known.insert(uri, 1);
                let target = uri.strip_prefix('#').and_then(|pointer| root.pointer(pointer));
                let cases = target.map_or(1, |target| alternatives(target, root, known));
                known.insert(uri, cases);
                cases
            }
            ("allOf", _) => parts.map(|part| alternatives(part, root, known)).fold(1, usize::saturating_mul),
            ("anyOf" | "oneOf", _) => parts.map(|part| alternatives(part, root, known)).fold(0, usize::saturating_add),
            _ => {
                nested = parts.map(|part| alternatives(part, root, known)).fold(nested, usize::max);
                1
            }
        };
        combined = combined.saturating_mul(factor.max(1));
    }
    combined.saturating_mul(nested)
}

/// With what the compiler has to be told.
fn strict(parameters: &Value) -> Value {
    let mut schema = parameters.clone();
    // In the oldest drafts a plain `id` changes what a reference means.
    schema.as_object_mut().map(|fields| fields.shift_remove("$schema"));
    // Left free, a small model invents parameters that no function takes.
    let widening = ["additionalProperties", "patternProperties", "minProperties", "allOf", "anyOf", "oneOf", "$ref"];
    let is_listed = |name: &Value| name.as_str().is_some_and(|name| parameters["properties"].get(name).is_some());
    if parameters["properties"].is_object()
        && widening.iter().all(|key| parameters.get(key).is_none())
        && parameters["required"].as_array().into_iter().flatten().all(is_listed)
    {
        schema["additionalProperties"] = false.into();
    }
    schema["type"] = "object".into();
    // Spaced as chat templates space it. Lenient, since schemas made from types often have keywords that it lacks.
    schema["x-guidance"] =
        json!({"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": false, "lenient": true});
    schema
}
