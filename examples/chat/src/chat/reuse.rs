//! Works out which cached tokens a new prompt can keep.
//!
//! Tokens are compared by what they spell. A model often writes a word with other tokens than the tokenizer would,
//! and comparing numbers would then read its reply again; for a recurrent model, the whole conversation.

use std::ops::Range;

use llama_paging::token::LlamaToken;

/// How to get from the cached tokens to a prompt.
#[derive(Debug, PartialEq, Eq)]
pub struct Plan {
    /// The cached tokens to cut out of the middle.
    pub gap: Range<usize>,
    /// How many of `tokens` are then cached.
    pub kept: usize,
    /// The prompt, in the cache's spelling.
    pub tokens: Vec<LlamaToken>,
}

/// The bytes of a token. Control tokens have none, and match only themselves.
pub type Spell<'a> = &'a dyn Fn(LlamaToken) -> Vec<u8>;

/// Keeps the start that both have in common.
pub fn extend(cached: &[LlamaToken], prompt: &[LlamaToken], spell: Spell) -> Plan {
    let (kept, covered) = common_start(cached, prompt, spell);
    Plan { gap: kept..kept, kept, tokens: [&cached[..kept], &prompt[covered..]].concat() }
}

/// For a prompt that lost turns: also keeps the longest later run of the cache that continues the common start.
pub fn close_gap(cached: &[LlamaToken], prompt: &[LlamaToken], spell: Spell) -> Plan {
    let (head, covered) = common_start(cached, prompt, spell);
    let rest = &prompt[covered..];
    let (mut resume, mut tail) = (head, (0, 0));
    for start in head..cached.len() {
        if cached.len() - start <= tail.0 {
            break;
        }
        let run = common_start(&cached[start..], rest, spell);
        if run.0 > tail.0 {
            (resume, tail) = (start, run);
        }
    }
    let tokens = [&cached[..head], &cached[resume..resume + tail.0], &rest[tail.1..]].concat();
    Plan { gap: head..resume, kept: head + tail.0, tokens }
}

/// The lengths of the longest starts of `a` and `b` that spell the same.
fn common_start(a: &[LlamaToken], b: &[LlamaToken], spell: Spell) -> (usize, usize) {
    let (mut i, mut j) = (0, 0);
    while let Some((step_a, step_b)) = next_match(&a[i..], &b[j..], spell) {
        (i, j) = (i + step_a, j + step_b);
    }
    (i, j)
}

/// The lengths of the shortest starts of `a` and `b` that spell the same.
fn next_match(a: &[LlamaToken], b: &[LlamaToken], spell: Spell) -> Option<(usize, usize)> {
    if a.first()? == b.first()? {
        return Some((1, 1));
    }
    let (mut taken, mut spelled) = ([0, 0], [Vec::new(), Vec::new()]);
    loop {
        let behind = usize::from(spelled[0].len() > spelled[1].len());
        let bytes = spell(*[a, b][behind].get(taken[behind])?);
        spelled[behind].extend_from_slice(&bytes);
        taken[behind] += 1;
        if bytes.is_empty() || spelled[0].iter().zip(&spelled[1]).any(|(x, y)| x != y) {
            return None;
        }
        if spelled[0].len() == spelled[1].len() {
            return Some(taken.into());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A token's number is its bytes. `#` is a control token.
    fn tokens(text: &str) -> Vec<LlamaToken> {
        let number = |word: &str| word.bytes().fold(0, |number, byte| number << 8 | i32::from(byte));
        text.split(' ').map(|word| LlamaToken(if word == "#" { 0 } else { number(word) })).collect()
    }

    fn spell(token: LlamaToken) -> Vec<u8> {
        token.0.to_be_bytes().into_iter().filter(|&byte| byte != 0).collect()
    }

    #[test]
    fn the_models_own_spelling_is_kept() {
        let plan = extend(&tokens("# h ell o !"), &tokens("# he llo ! # hi"), &spell);
        assert_eq!(plan, Plan { gap: 5..5, kept: 5, tokens: tokens("# h ell o ! # hi") });
    }

    #[test]
    fn other_text_and_control_tokens_end_the_match() {
        assert_eq!(extend(&tokens("a he lp"), &tokens("a hel lo"), &spell).kept, 1);
        assert_eq!(extend(&tokens("a # b"), &tokens("a b"), &spell).kept, 1);
        assert_eq!(extend(&tokens("a he"), &tokens("a hel"), &spell).tokens, tokens("a hel"));
    }

    #[test]
    fn a_dropped_turn_becomes_a_gap() {
        let plan = close_gap(&tokens("sys # q1 # a1 # q2 # a 2"), &tokens("sys # q2 # a2 # q3"), &spell);
        assert_eq!(plan, Plan { gap: 2..6, kept: 6, tokens: tokens("sys # q2 # a 2 # q3") });
    }
}
