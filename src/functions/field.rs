//! A function's parameter: the kind of value that it takes, and the form that its schema describes.

use chrono::{Datelike, Local, NaiveDate, NaiveTime, SecondsFormat};
use serde_json::{Value, json};

use super::codes::CodeForm;
use super::reading::words::{Word, has_phrase, joined, split, split_name};
use super::reading::{Said, seconds_in};

const PEOPLE: &str = "person customer client caller guest patient passenger contact recipient employee member owner \
    attendee user driver doctor provider student tenant full first last surname";
const PLACES: &str = "city town location place destination origin country airport station branch region state";
const CODES: &str =
    "id number num no code zip zipcode postcode postal pin reference ref sku plate isbn vin serial digits";
/// What these are given is knowledge, such as "EUR" for euros, and not the caller's own words.
const TRANSLATED: &str = "currency language locale timezone zone tz iata symbol ticker lat latitude lon lng longitude";
const MAX_REFERENCES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Date,
    Month,
    Year,
    Time,
    DateTime,
    Email,
    Phone,
    Code,
    Number,
    Person,
    Place,
    Address,
    Street,
    Choice,
    Flag,
    Translated,
    Text,
    List,
    Object,
}

pub struct Field<'a> {
    pub name: &'a str,
    pub schema: &'a Value,
    pub kind: Kind,
    pub is_required: bool,
    /// The words of its name.
    pub label: Vec<Word>,
    /// The words of its description.
    pub about: Vec<Word>,
    pub form: CodeForm<'a>,
    description: &'a str,
}

impl<'a> Field<'a> {
    /// The properties of an object's schema, which is `root` or a part of it.
    pub fn all(object: &'a Value, root: &'a Value) -> Vec<Self> {
        let is_required =
            |name: &str| object["required"].as_array().is_some_and(|all| all.iter().any(|own| own == name));
        let properties = object["properties"].as_object().into_iter().flatten();
        properties
            .map(|(name, schema)| Self { is_required: is_required(name), ..Self::new(name, schema, root) })
            .collect()
    }

    pub fn new(name: &'a str, outer: &'a Value, root: &'a Value) -> Self {
        let schema = resolve(outer, root);
        let description = outer["description"].as_str().or(schema["description"].as_str()).unwrap_or_default();
        let (label, about) = (split_name(name), split(description));
        let form = CodeForm::new(description, &about);
        let wants_digits = schema["pattern"].as_str().is_some_and(|own| own.contains("\\d") || own.contains("[0-9]"));
        let kind = match kind(schema, &label, &about) {
            Kind::Text if form.has_lettered_example() || wants_digits => Kind::Code,
            kind => kind,
        };
        Self { name, schema, kind, is_required: false, label, about, form, description }
    }

    /// Whether its name has any of these words.
    pub fn is_named(&self, list: &str) -> bool {
        self.label.iter().any(|word| word.is(list))
    }

    /// Whether its name or its description has.
    pub fn is_about(&self, list: &str) -> bool {
        self.is_named(list) || self.about.iter().any(|word| word.is(list))
    }

    pub fn choices(&self) -> &'a [Value] {
        self.schema["enum"]
            .as_array()
            .map(Vec::as_slice)
            .or(self.schema.get("const").map(std::slice::from_ref))
            .unwrap_or_default()
    }

    /// What a caller would call it.
    pub fn spoken_name(&self) -> String {
        let label = joined(&self.label);
        let first_words = self.about.iter().skip_while(|word| word.is("the a an")).take(5);
        let first_words =
            first_words.enumerate().take_while(|(at, word)| *at == 0 || word.runs_on()).map(|(_, word)| word.clone());
        match label.as_str() {
            "phone" | "mobile" | "telephone" => "phone number".into(),
            "email" => "email address".into(),
            "dob" => "date of birth".into(),
            "name" if has_phrase(&self.about, "full name") => "full name".into(),
            _ if !self.label.iter().any(|word| word.is_content() && !word.is_letter()) && !self.about.is_empty() => {
                joined(&Vec::from_iter(first_words))
            }
            _ => label.split(' ').map(|word| if word == "id" { "ID" } else { word }).collect::<Vec<_>>().join(" "),
        }
    }

    /// The seconds in its unit, if it is a length of time.
    pub fn unit(&self) -> Option<f64> {
        self.label.iter().chain(&self.about).find_map(seconds_in)
    }

    /// What was said, in this field's form, if it is of its kind and its schema allows it.
    pub fn write(&self, said: &Said) -> Option<Value> {
        let forms = match (self.kind, said) {
            (Kind::Date, Said::Date(date)) => vec![json!(date.format(self.date_form()).to_string())],
            (Kind::Time, Said::Time(time)) => vec![json!(clock(time.minutes)?.format(self.time_form()).to_string())],
            (Kind::Month, Said::Month(first) | Said::Date(first)) => {
                let form = if self.is_about("yyyy") { "%Y-%m" } else { "%B" };
                vec![json!(first.format(form).to_string()), json!(first.month())]
            }
            (Kind::Year, Said::Month(first)) => vec![json!(first.year()), json!(first.year().to_string())],
            (Kind::Year, Said::Number(year)) if *year >= 1000.0 => vec![number(*year), json!(year.to_string())],
            (Kind::Email, Said::Email(text)) | (Kind::Street, Said::Street(text)) => vec![json!(text)],
            (Kind::Address, Said::Address(text)) => vec![json!(text)],
            (Kind::Person | Kind::Place, Said::Name(text)) | (Kind::Place, Said::Address(text)) => vec![json!(text)],
            (Kind::Phone | Kind::Code, Said::Code(code)) => {
                let spellings = self.form.spellings(code, self.kind == Kind::Phone);
                let number = spellings.iter().find_map(|own| own.parse::<u64>().ok());
                spellings.into_iter().map(Value::from).chain(number.map(Value::from)).collect()
            }
            (Kind::Number, Said::Seconds(seconds)) => vec![number(seconds / self.unit()?)],
            (Kind::Number, Said::Number(amount)) => {
                let is_in_cents = self.is_about("cents pence");
                vec![number(if is_in_cents { (amount * 100.0).round() } else { *amount })]
            }
            _ => Vec::new(),
        };
        forms.into_iter().find(|form| self.allows(form))
    }

    pub fn write_date_time(&self, date: NaiveDate, minutes: u32) -> Option<Value> {
        let moment = date.and_time(clock(minutes)?);
        let text = if self.schema["format"] == "date-time" {
            moment.and_local_timezone(Local).earliest()?.to_rfc3339_opts(SecondsFormat::Secs, true)
        } else {
            let described = self.description.to_uppercase();
            let seconds = if described.contains("HH:MM") && !described.contains(":SS") { "" } else { ":%S" };
            let between = if described.contains("DD HH") { " " } else { "T" };
            moment.format(&format!("%F{between}%H:%M{seconds}")).to_string()
        };
        Some(json!(text)).filter(|text| self.allows(text))
    }

    /// By its type, bounds, length and pattern.
    pub fn allows(&self, value: &Value) -> bool {
        let holds = |key: &str, test: &dyn Fn(f64) -> bool| self.schema[key].as_f64().is_none_or(test);
        if let Some(text) = value.as_str() {
            let (length, pattern) = (text.chars().count() as f64, self.schema["pattern"].as_str());
            let pattern = pattern.and_then(|pattern| regex_lite::Regex::new(pattern).ok());
            (self.schema["type"].is_null() || has_type(self.schema, "string"))
                && holds("minLength", &|least| length >= least)
                && holds("maxLength", &|most| length <= most)
                && pattern.is_none_or(|pattern| pattern.is_match(text))
        } else if let Some(amount) = value.as_f64() {
            (has_type(self.schema, "number") || (has_type(self.schema, "integer") && !value.is_f64()))
                && holds("minimum", &|least| amount >= least)
                && holds("maximum", &|most| amount <= most)
                && holds("exclusiveMinimum", &|least| amount > least)
                && holds("exclusiveMaximum", &|most| amount < most)
                && holds("multipleOf", &|step| ((amount / step).round() * step - amount).abs() < 1e-9)
        } else {
            false
        }
    }

    fn date_form(&self) -> &'static str {
        let forms = [
            ("MM/DD/YYYY", "%m/%d/%Y"),
            ("DD/MM/YYYY", "%d/%m/%Y"),
            ("MM-DD-YYYY", "%m-%d-%Y"),
            ("DD-MM-YYYY", "%d-%m-%Y"),
            ("DD.MM.YYYY", "%d.%m.%Y"),
            ("YYYY/MM/DD", "%Y/%m/%d"),
            ("YYYYMMDD", "%Y%m%d"),
        ];
        forms.iter().find(|(name, _)| self.description.to_uppercase().contains(name)).map_or("%F", |(_, form)| form)
    }

    fn time_form(&self) -> &'static str {
        if self.schema["format"] == "time" || has_phrase(&self.about, "hh mm ss") {
            "%H:%M:%S"
        } else if has_phrase(&self.about, "am, pm, 12 hour") && !has_phrase(&self.about, "24") {
            "%-I:%M %p"
        } else {
            "%H:%M"
        }
    }
}

fn clock(minutes: u32) -> Option<NaiveTime> {
    NaiveTime::from_hms_opt(minutes / 60, minutes % 60, 0)
}

/// An integer, if it is whole.
pub fn number(amount: f64) -> Value {
    if amount.fract() == 0.0 && amount.abs() < 9e15 { json!(amount as i64) } else { json!(amount) }
}

fn has_type(schema: &Value, name: &str) -> bool {
    schema["type"] == name || schema["type"].as_array().is_some_and(|all| all.iter().any(|own| own == name))
}

/// Through references, and through the choice between a value and null that stands for an optional type.
fn resolve<'a>(mut schema: &'a Value, root: &'a Value) -> &'a Value {
    for _ in 0..MAX_REFERENCES {
        let target = schema["$ref"].as_str().and_then(|uri| root.pointer(uri.strip_prefix('#')?));
        let cases = ["anyOf", "oneOf", "allOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten();
        match (target, &cases.filter(|case| case["type"] != "null").collect::<Vec<_>>()[..]) {
            (Some(inner), _) | (None, &[inner]) => schema = inner,
            _ => break,
        }
    }
    schema
}

fn kind(schema: &Value, label: &[Word], about: &[Word]) -> Kind {
    let named = |list: &str| label.iter().any(|word| word.is(list));
    let ends = |list: &str| label.last().is_some_and(|word| word.is(list));
    // Later words of a description are about something else, as in "A note for the city".
    let described = |list: &str| {
        about.iter().take_while(|word| !word.is("for of to that which if about")).take(4).any(|word| word.is(list))
    };
    let format = schema["format"].as_str().unwrap_or_default();
    let has_date = format == "date" || has_phrase(about, "yyyy, yyyymmdd") || named("date dob birthday birthdate");
    let has_time = format == "time" || has_phrase(about, "hh, ddthh") || ends("time");
    let is_numeric = has_type(schema, "integer") || has_type(schema, "number");
    match () {
        _ if schema["enum"].is_array() || schema.get("const").is_some() => Kind::Choice,
        _ if has_type(schema, "boolean") => Kind::Flag,
        _ if has_type(schema, "array") => Kind::List,
        _ if has_type(schema, "object") || schema["properties"].is_object() => Kind::Object,
        _ if named(TRANSLATED) || (named(PLACES) && (ends("code") || has_phrase(about, "iata, iso"))) => {
            Kind::Translated
        }
        _ if ends("phone mobile telephone tel cell")
            || (named("phone mobile telephone callback") && ends("number")) =>
        {
            Kind::Phone
        }
        _ if ends("month") && !has_phrase(about, "dd") => Kind::Month,
        _ if ends("year") => Kind::Year,
        _ if is_numeric => {
            if ends(CODES) {
                Kind::Code
            } else {
                Kind::Number
            }
        }
        _ if format == "date-time" || named("datetime timestamp") || (has_date && has_time) => Kind::DateTime,
        _ if has_phrase(about, "iso") && (has_time || has_phrase(about, "time, datetime")) => Kind::DateTime,
        _ if has_date => Kind::Date,
        _ if has_time => Kind::Time,
        _ if format == "email" || ends("email") || (named("email") && ends("address")) => Kind::Email,
        _ if ends(CODES) || (named("last") && label.last().is_some_and(|word| word.is("4 four"))) => Kind::Code,
        _ if (ends("street road") || (named("street") && ends("name")))
            && (has_phrase(about, "without, no, name") || !has_phrase(about, "number, address")) =>
        {
            Kind::Street
        }
        _ if has_phrase(about, "landmark, or place") || ends("pickup dropoff") => Kind::Place,
        _ if ends("address street") => Kind::Address,
        _ if ends(PLACES) || (named(PLACES) && ends("name")) => Kind::Place,
        _ if ends(PEOPLE)
            || (ends("name")
                && (named(PEOPLE)
                    || (label.len() == 1
                        && (about.len() < 2
                            || about.iter().any(|word| {
                                word.is(PEOPLE) || word.text.ends_with("'s") || word.is("under who")
                            }))))) =>
        {
            Kind::Person
        }
        _ if ends("day") || described("date") => Kind::Date,
        _ if named("body message text subject note notes query description reason title summary") => Kind::Text,
        _ if described("email mail") => Kind::Email,
        _ if described("phone mobile telephone") => Kind::Phone,
        _ if described("address") => Kind::Address,
        _ if described(PLACES) => Kind::Place,
        _ if described("number id code") => Kind::Code,
        _ if described("recipient person who") => Kind::Person,
        _ => Kind::Text,
    }
}
