//! A model's Jinja chat template, rendered as Hugging Face's `transformers` does.

use std::fmt::Write;

use anyhow::{Context, Result, ensure};
use chrono::{DateTime, Local};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, ErrorKind, Value, context};

/// For models that have no template.
pub const CHATML: &str = "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}\
    {% endfor %}{{ '<|im_start|>assistant\\n' }}";

/// A template comes from a download, so it gets only so many steps.
const FUEL: u64 = 50_000_000;
const NAME: &str = "chat";
const UNUSABLE: &str = "the chat template does not work (give another with --chat-template-file)";

pub struct Message {
    pub role: &'static str,
    pub content: String,
}

pub struct Template {
    environment: Environment<'static>,
    /// Templates of vision models take a list of typed parts, and print nothing for a string.
    wants_parts: bool,
}

impl Template {
    pub fn new(source: &str, bos: &str, eos: &str) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_global("bos_token", bos.to_owned());
        environment.add_global("eos_token", eos.to_owned());
        environment.add_function("raise_exception", |message: String| -> Result<Value, Error> {
            Err(Error::new(ErrorKind::InvalidOperation, message))
        });
        // `generation` blocks mark the replies for training, and are no part of Jinja.
        let source = [(" generation ", " if true "), (" endgeneration ", " endif ")]
            .iter()
            .flat_map(|(from, to)| ["{%", "{%-"].map(|open| (format!("{open}{from}"), format!("{open}{to}"))))
            .fold(source.to_owned(), |source, (from, to)| source.replace(&from, &to));
        environment.add_template_owned(NAME, source).context(UNUSABLE)?;
        let mut template = Self { environment, wants_parts: false };
        let probe = [Message { role: "user", content: "Is this printed?".to_owned() }];
        let is_printed = |template: &Self| template.render(&probe, 0).map(|text| text.contains(&probe[0].content));
        template.wants_parts = !is_printed(&template).unwrap_or(false);
        ensure!(is_printed(&template)?, "{UNUSABLE}: it leaves the messages out");
        Ok(template)
    }

    /// The prompt for the reply to `messages`. A template that prints the date gets `date`, in Unix time: were it to
    /// change at midnight, the whole conversation would be read again.
    pub fn render(&self, messages: &[Message], date: i64) -> Result<String> {
        let rendered = self.render_as_given(messages, date);
        if let (Err(_), [system @ Message { role: "system", .. }, first, rest @ ..]) = (&rendered, messages) {
            // Some templates know no system role.
            let first = Message { role: first.role, content: format!("{}\n\n{}", system.content, first.content) };
            return self.render_as_given([&first].into_iter().chain(rest), date).context(UNUSABLE);
        }
        rendered.context(UNUSABLE)
    }

    fn render_as_given<'a>(&self, messages: impl IntoIterator<Item = &'a Message>, date: i64) -> Result<String, Error> {
        let message = |Message { role, content }: &Message| {
            let text = Value::from(content.as_str());
            let content = if self.wants_parts { vec![context! { type => "text", text }].into() } else { text };
            context! { role => *role, content }
        };
        let messages: Vec<Value> = messages.into_iter().map(message).collect();
        let date = DateTime::from_timestamp(date, 0).unwrap_or_default().with_timezone(&Local);
        let strftime_now = Value::from_function(move |format: String| {
            let mut text = String::new();
            write!(text, "{}", date.format(&format)).map(|()| text).map_err(Error::from)
        });
        self.environment.get_template(NAME)?.render(context! { messages, strftime_now, add_generation_prompt => true })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The middle of 2024, in every time zone.
    const DATE: i64 = 1_720_000_000;

    fn render(source: &str) -> Result<String> {
        let messages = [("system", "Be brief."), ("user", " <b>Hi ")];
        let messages = messages.map(|(role, content)| Message { role, content: content.into() });
        Template::new(source, "<s>", "</s>")?.render(&messages, DATE)
    }

    #[test]
    fn what_transformers_adds_to_jinja_works() {
        let source = "{{ bos_token }}{{ strftime_now('%Y') }}
  {% for m in messages[::-1] %}
    {%- generation -%}{{ m['content'].strip() }}{% endgeneration %}
    {% if m.role.startswith('u') %}{% break %}{% endif %}
  {% endfor %}
{{ tools is defined }} {{ [1] | tojson }}";
        assert_eq!(render(source).unwrap().to_lowercase(), "<s>2024\n<b>hifalse [1]");
    }

    #[test]
    fn a_refused_system_prompt_joins_the_first_message() {
        let source = "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}\
            {{ m.role }}:{{ m.content }}{% endfor %}";
        assert_eq!(render(source).unwrap(), "user:Be brief.\n\n <b>Hi ");
    }

    #[test]
    fn a_vision_models_template_gets_parts() {
        let source = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}";
        assert_eq!(render(source).unwrap(), "Be brief. <b>Hi ");
    }

    #[test]
    fn a_broken_template_names_the_way_out() {
        for source in ["{% if", "no messages", "{{ raise_exception('no') }}", "{{ strftime_now('%!') }}"] {
            assert!(render(source).unwrap_err().to_string().contains("--chat-template-file"), "{source}");
        }
    }
}
