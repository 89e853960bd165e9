"""Tells the internet from this machine and its private networks."""

from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address


def is_public(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        if address in IPv6Network("64:ff9b::/96"):  # a gateway to IPv4
            return is_public(str(IPv4Address(address.packed[-4:])))
        if inner := address.ipv4_mapped or address.sixtofour:
            return is_public(str(inner))
        if address.is_site_local:
            return False
    return address.is_global and not (address.is_multicast or address.is_reserved)
