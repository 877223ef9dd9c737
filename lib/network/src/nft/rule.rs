//! The parts of a rule. `vec![ip.saddr().is_in("pods"), DROP]` is nft's `ip saddr @pods drop`.

use std::net::IpAddr;

use nftables::expr::{
    BinaryOperation, CT, CTDir, Expression, Meta, MetaKey, NamedExpression, Payload, PayloadBase, PayloadField,
    PayloadRaw, SetItem,
};
use nftables::schema::SetType;
use nftables::stmt::{self, JumpTarget, Mangle, Match, Operator, SetOp, Statement};
use nftables::types::NfFamily;

use super::table::Element;

pub(crate) const ACCEPT: Statement<'static> = Statement::Accept(None);
pub(crate) const DROP: Statement<'static> = Statement::Drop(None);
pub(crate) const RETURN: Statement<'static> = Statement::Return(None);

pub(crate) fn jump(chain: &str) -> Statement<'static> {
    Statement::Jump(JumpTarget { target: chain.to_owned().into() })
}

pub(crate) fn goto(chain: &str) -> Statement<'static> {
    Statement::Goto(JumpTarget { target: chain.to_owned().into() })
}

/// Something that a rule reads from a packet or its connection.
pub(crate) struct Field(pub(crate) Expression<'static>);

pub(crate) fn header(protocol: &'static str, field: &'static str) -> Field {
    let field = PayloadField { protocol: protocol.into(), field: field.into() };
    Field(Expression::Named(NamedExpression::Payload(Payload::PayloadField(field))))
}

/// `len` bits, from `offset` bits into a header, for a field that nft has no name for.
pub(crate) fn raw(base: PayloadBase, offset: u32, len: u32) -> Field {
    Field(Expression::Named(NamedExpression::Payload(Payload::PayloadRaw(PayloadRaw { base, offset, len }))))
}

pub(crate) fn meta(key: MetaKey) -> Field {
    Field(Expression::Named(NamedExpression::Meta(Meta { key })))
}

/// Sets these bits of the packet's mark, and keeps the others.
pub(crate) fn set_mark_bits(bits: u32) -> Statement<'static> {
    let marked = BinaryOperation::OR(vec![meta(MetaKey::Mark).0, Expression::Number(bits)]);
    meta(MetaKey::Mark).set_to(Expression::BinaryOperation(Box::new(marked)))
}

pub(crate) fn ct(key: &str, dir: Option<CTDir>) -> Field {
    Field(Expression::Named(NamedExpression::CT(CT { key: key.to_owned().into(), family: None, dir })))
}

pub(crate) fn concat(fields: impl IntoIterator<Item = Field>) -> Field {
    Field(Expression::Named(NamedExpression::Concat(fields.into_iter().map(|field| field.0).collect())))
}

impl Field {
    pub(crate) fn masked(self, mask: impl Into<Element>) -> Self {
        Self(Expression::BinaryOperation(Box::new(BinaryOperation::AND(self.0, (&mask.into()).into()))))
    }

    pub(crate) fn is(&self, value: impl Into<Element>) -> Statement<'static> {
        self.compare(Operator::EQ, (&value.into()).into())
    }

    pub(crate) fn is_not(&self, value: impl Into<Element>) -> Statement<'static> {
        self.compare(Operator::NEQ, (&value.into()).into())
    }

    pub(crate) fn is_one_of(&self, values: impl IntoIterator<Item = impl Into<Element>>) -> Statement<'static> {
        let items = values.into_iter().map(|value| SetItem::Element((&value.into()).into()));
        self.compare(Operator::EQ, Expression::Named(NamedExpression::Set(items.collect())))
    }

    /// For `ct state` and `ct status`.
    pub(crate) fn has_any(&self, flags: &[&'static str]) -> Statement<'static> {
        self.compare(Operator::IN, Expression::List(flags.iter().map(|&it| Expression::String(it.into())).collect()))
    }

    pub(crate) fn is_in(&self, set: &str) -> Statement<'static> {
        self.compare(Operator::EQ, Expression::String(format!("@{set}").into()))
    }

    pub(crate) fn is_not_in(&self, set: &str) -> Statement<'static> {
        self.compare(Operator::NEQ, Expression::String(format!("@{set}").into()))
    }

    /// Changes the field in the packet.
    pub(crate) fn set_to(self, value: Expression<'static>) -> Statement<'static> {
        Statement::Mangle(Mangle { key: self.0, value })
    }

    /// For a dynamic set.
    pub(crate) fn add_to(self, set: &str) -> Statement<'static> {
        Statement::Set(stmt::Set { op: SetOp::Add, elem: self.0, set: format!("@{set}").into() })
    }

    fn compare(&self, op: Operator, right: Expression<'static>) -> Statement<'static> {
        Statement::Match(Match { left: self.0.clone(), right, op })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IpFamily {
    V4,
    V6,
}

impl IpFamily {
    pub(crate) fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub(crate) fn table_family(self) -> NfFamily {
        if self == Self::V4 { NfFamily::IP } else { NfFamily::IP6 }
    }

    pub(crate) fn address_type(self) -> SetType {
        if self == Self::V4 { SetType::Ipv4Addr } else { SetType::Ipv6Addr }
    }

    /// nft's name for the header.
    pub(crate) fn name(self) -> &'static str {
        if self == Self::V4 { "ip" } else { "ip6" }
    }

    pub(crate) fn saddr(self) -> Field {
        header(self.name(), "saddr")
    }

    pub(crate) fn daddr(self) -> Field {
        header(self.name(), "daddr")
    }

    /// The address that opened the packet's connection, before any masquerading.
    pub(crate) fn client(self) -> Field {
        ct(&format!("{} saddr", self.name()), Some(CTDir::Original))
    }

    /// The address that answers the packet's connection, after any translation of a Service or host port.
    pub(crate) fn server(self) -> Field {
        ct(&format!("{} saddr", self.name()), Some(CTDir::Reply))
    }
}
