//! A protobuf message without its schema. Fields that are not asked for pass unchanged, also those of a newer
//! Kubernetes.

const VARINT: u64 = 0;
const DELIMITED: u64 = 2;

/// Each field's tag, and its bytes without a length.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message(Vec<(u64, Vec<u8>)>);

fn read_varint(input: &mut &[u8]) -> Option<u64> {
    let bytes = input.split_off(..=input.iter().take(10).position(|byte| *byte < 0x80)?)?;
    Some(bytes.iter().rev().fold(0, |sum, byte| (sum << 7) | u64::from(byte & 0x7f)))
}

fn write_varint(output: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        output.push(value.to_le_bytes()[0] | 0x80);
        value >>= 7;
    }
    output.push(value.to_le_bytes()[0]);
}

impl Message {
    pub fn parse(mut input: &[u8]) -> Option<Self> {
        let mut fields = Vec::new();
        while !input.is_empty() {
            let tag = read_varint(&mut input)?;
            let length = match tag & 7 {
                VARINT => input.iter().position(|byte| *byte < 0x80)? + 1,
                1 => 8,
                DELIMITED => usize::try_from(read_varint(&mut input)?).ok()?,
                5 => 4,
                _ => return None,
            };
            fields.push((tag, input.split_off(..length)?.to_vec()));
        }
        Some(Self(fields))
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut output = Vec::new();
        for (tag, bytes) in &self.0 {
            write_varint(&mut output, *tag);
            if tag & 7 == DELIMITED {
                write_varint(&mut output, bytes.len() as u64);
            }
            output.extend(bytes);
        }
        output
    }

    fn all(&self, field: u64) -> impl Iterator<Item = &[u8]> {
        self.0.iter().filter(move |(tag, _)| tag >> 3 == field).map(|(_, bytes)| bytes.as_slice())
    }

    pub fn has(&self, field: u64) -> bool {
        self.all(field).next().is_some()
    }

    /// Empty if the field is absent.
    pub fn bytes(&self, field: u64) -> &[u8] {
        self.all(field).next().unwrap_or_default()
    }

    pub fn text(&self, field: u64) -> &str {
        str::from_utf8(self.bytes(field)).unwrap_or_default()
    }

    pub fn is(&self, field: u64) -> bool {
        self.bytes(field) == [1]
    }

    pub fn child(&self, field: u64) -> Self {
        Self::parse(self.bytes(field)).unwrap_or_default()
    }

    pub fn children(&self, field: u64) -> impl Iterator<Item = Self> {
        self.all(field).filter_map(Self::parse)
    }

    pub fn remove(&mut self, fields: &[u64]) {
        self.0.retain(|(tag, _)| !fields.contains(&(tag >> 3)));
    }

    /// Of a map whose keys are strings.
    pub fn remove_entries(&mut self, field: u64, keys: &[&str]) {
        let is_listed = |bytes: &[u8]| Self::parse(bytes).is_some_and(|entry| keys.contains(&entry.text(1)));
        self.0.retain(|(tag, bytes)| tag >> 3 != field || !is_listed(bytes));
    }

    pub fn set(&mut self, field: u64, bytes: impl Into<Vec<u8>>) {
        self.remove(&[field]);
        self.0.push(((field << 3) | DELIMITED, bytes.into()));
    }

    /// Changes each message in the field.
    pub fn edit(&mut self, field: u64, mut change: impl FnMut(&mut Self)) {
        for (_, bytes) in self.0.iter_mut().filter(|(tag, _)| *tag == (field << 3) | DELIMITED) {
            if let Some(mut child) = Self::parse(bytes) {
                change(&mut child);
                *bytes = child.encode();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_leaves_every_other_field_as_it_was() {
        let others = [&[0x08, 0x96, 0x01, 0x11][..], &[7; 8], &[0x1d], &[9; 4]].concat();
        let stored = [&others[..], &[0xa2, 0x06, 3, 0x0a, 1, b'a']].concat();
        let mut message = Message::parse(&stored).unwrap();
        assert_eq!((message.encode(), message.child(100).text(1)), (stored.clone(), "a"));
        message.edit(100, |child| child.set(1, [b'b'; 200]));
        assert_eq!(message.encode(), [&others[..], &[0xa2, 0x06, 0xcb, 1, 0x0a, 0xc8, 1], &[b'b'; 200]].concat());
        assert_eq!(Message::parse(&stored[..stored.len() - 1]), None);
    }
}
