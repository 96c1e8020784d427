import io.debezium.engine.*;
import io.debezium.engine.format.Json;
import java.io.FileReader;
import java.util.*;
import java.util.concurrent.Future;
import org.apache.kafka.clients.admin.*;
import org.apache.kafka.clients.producer.*;
import org.apache.kafka.common.serialization.StringSerializer;

/** A connector into Kafka, at least once as under Kafka Connect. Its argument is a file of settings. */
public class Peer {
    public static void main(String[] args) throws Exception {
        Properties settings = new Properties();
        settings.load(new FileReader(args[0]));
        // One request at a time. If a new partition refuses the first batch and takes the second, the first never gets in.
        Map<String, Object> client = Map.of(
            "bootstrap.servers", settings.getProperty("peer.broker"), "max.in.flight.requests.per.connection", 1);
        int partitions = Integer.parseInt(settings.getProperty("peer.partitions"));
        Admin admin = Admin.create(client);
        Set<String> topics = new HashSet<>(admin.listTopics().names().get());
        Producer<String, String> kafka = new KafkaProducer<>(client, new StringSerializer(), new StringSerializer());

        DebeziumEngine<ChangeEvent<String, String>> engine = DebeziumEngine.create(Json.class, Json.class, Json.class)
            .using(settings)
            .using((success, message, error) -> {
                if (error != null) error.printStackTrace();
                Runtime.getRuntime().halt(1);
            })
            .notifying((events, committer) -> {
                try {
                    List<Future<RecordMetadata>> sent = new ArrayList<>();
                    for (ChangeEvent<String, String> event : events) {
                        String topic = event.destination();
                        if (topics.add(topic)) {
                            admin.createTopics(List.of(new NewTopic(topic, partitions, (short) 1))).all().get();
                        }
                        ProducerRecord<String, String> record = new ProducerRecord<>(topic, event.key(), event.value());
                        for (Header<String> header : event.<String>headers()) {
                            String text = header.getValue();
                            record.headers().add(header.getKey(), text == null ? null : text.getBytes("UTF-8"));
                        }
                        if (topic.endsWith(".marks")) kafka.flush();  // so that a mark shows all before it to be there
                        sent.add(kafka.send(record));
                    }
                    for (Future<RecordMetadata> one : sent) one.get();
                } catch (Exception error) {
                    throw new RuntimeException(error);
                }
                for (ChangeEvent<String, String> event : events) committer.markProcessed(event);
                committer.markBatchFinished();
            }).build();
        engine.run();
    }
}
