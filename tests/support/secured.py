"""A MySQL and a broker that let nobody in without TLS or a password."""

from contextlib import contextmanager
from dataclasses import dataclass

from cryptography.hazmat.primitives.serialization import PrivateFormat

from lakeflow_cdc.local.children import free_ports
from tests.support import brokers, certificates, servers

MARK = "Zq7swordfish"  # in every password, so that a search finds one however it was escaped
PASSWORD = f'{MARK} "\\;{MARK}'
_BROKER = """\
process.roles=broker,controller
node.id=1
controller.quorum.voters=1@127.0.0.1:{controller}
controller.listener.names=CONTROLLER
inter.broker.listener.name=INNER
listeners=CONTROLLER://127.0.0.1:{controller},INNER://127.0.0.1:{inner},{listeners}
listener.security.protocol.map=CONTROLLER:PLAINTEXT,INNER:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL,SASL_PLAINTEXT:SASL_PLAINTEXT
log.dirs=data
offsets.topic.num.partitions=1
offsets.topic.replication.factor=1
transaction.state.log.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
ssl.keystore.type=PEM
ssl.keystore.location=both.pem
ssl.truststore.type=PEM
ssl.truststore.location={ca}
listener.name.ssl.ssl.client.auth=required
listener.name.sasl_ssl.sasl.enabled.mechanisms=SCRAM-SHA-512
listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config={security}.scram.ScramLoginModule required;
listener.name.sasl_plaintext.sasl.enabled.mechanisms=PLAIN
listener.name.sasl_plaintext.plain.sasl.jaas.config={security}.plain.PlainLoginModule required user_cdc="{escaped}";
"""


@dataclass(frozen=True)
class Keys:
    ca: certificates.Pair
    stranger: certificates.Pair
    server: certificates.Pair
    client: certificates.Pair

    @classmethod
    def make(cls, folder):
        ca = certificates.authority(folder, "ca")
        client = certificates.issue(folder, "client", ca, PrivateFormat.TraditionalOpenSSL)
        return cls(ca, certificates.authority(folder, "stranger"), certificates.issue(folder, "server", ca), client)

    @property
    def of_client(self):
        return {"ca": str(self.ca.cert), "cert": str(self.client.cert), "key": str(self.client.key)}


@contextmanager
def mysql(folder, keys):
    """`secure` must use TLS, and `certified` must show a certificate too."""
    tls = [f"--ssl-ca={keys.ca.cert}", f"--ssl-cert={keys.server.cert}", f"--ssl-key={keys.server.key}"]
    with servers.start(folder, more=tls) as server:
        with server.connect() as link, link.cursor() as cursor:
            cursor.execute("SET sql_log_bin = 0")
            for user, need in (("secure", "SSL"), ("certified", "X509")):
                cursor.execute(f"CREATE USER {user} IDENTIFIED BY %s REQUIRE {need}", (PASSWORD,))
                cursor.execute(f"GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {user}")
        yield server


@contextmanager
def broker(folder, keys):
    """Gives the `kafka` key of a pipeline for each protocol."""
    controller, inner, *others = free_ports(5)
    ports = dict(zip(("SSL", "SASL_SSL", "SASL_PLAINTEXT"), others, strict=True))
    (folder / "both.pem").write_text(keys.server.key.read_text() + keys.server.cert.read_text())
    (folder / "server.properties").write_text(
        _BROKER.format(
            controller=controller,
            inner=inner,
            listeners=",".join(f"{name}://127.0.0.1:{port}" for name, port in ports.items()),
            ca=keys.ca.cert,
            security="org.apache.kafka.common.security",
            escaped=PASSWORD.replace("\\", "\\\\").replace('"', '\\"').replace("\\", "\\\\"),
        )
    )
    auths = {
        "SSL": keys.of_client,
        "SASL_SSL": {"mechanism": "SCRAM-SHA-512", "user": "cdc", "password": MARK, "ca": str(keys.ca.cert)},
        "SASL_PLAINTEXT": {"user": "cdc", "password": PASSWORD},
    }
    with brokers.serving(folder, "-S", f"SCRAM-SHA-512=[name=cdc,password={MARK}]"):
        yield {
            name: {"bootstrap_servers": f"127.0.0.1:{port}", "auth": {"protocol": name} | auths[name]}
            for name, port in ports.items()
        }
