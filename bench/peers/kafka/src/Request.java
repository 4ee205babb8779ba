import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.node.ObjectNode;

/** One line from the harness. A missing field is an error, so that it cannot pass for zero. */
record Request(JsonNode fields) {
    String text(String name) {
        return fields.required(name).asText();
    }

    /** Returns a copy in which one field has another value. */
    Request with(String name, String value) {
        return new Request(((ObjectNode) fields).deepCopy().put(name, value));
    }

    int number(String name) {
        return Integer.parseInt(text(name));
    }

    int number(String name, int ifMissing) {
        return fields.has(name) ? number(name) : ifMissing;
    }
}
