"""The `tcp` transport, which works everywhere."""

from transfer.tcp.transport import TcpTransport

TRANSPORT = TcpTransport
