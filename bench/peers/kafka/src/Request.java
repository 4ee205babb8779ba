import com.fasterxml.jackson.databind.JsonNode;

/** One line from the harness. A missing field is an error, so that it cannot pass for zero. */
record Request(JsonNode fields) {
    String text(String name) {
        return fields.required(name).asText();
    }

    int number(String name) {
        return Integer.parseInt(text(name));
    }

    int number(String name, int ifMissing) {
        return fields.has(name) ? number(name) : ifMissing;
    }
}
